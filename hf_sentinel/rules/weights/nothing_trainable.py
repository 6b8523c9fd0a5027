"""No update can change the model: every weight is frozen, or the optimizer holds only frozen ones.

Usually an adapter was loaded for inference, or the model was frozen after its adapter was added. If your own code may
unfreeze weights later, this is only a warning.

Fix: make the adapter trainable, or unfreeze what you mean to train.
"""

from hf_sentinel.rules.kit import Advice, Census, Code, Contract, Review, SplitRule

_FROZEN = "no parameter of the model requires a gradient, so training cannot change it"
NEW_OPTIMIZER = Code(
    "trainer.optimizer = trainer.lr_scheduler = None", note="before train(), once the adapter is chosen"
)
_ADAPTER = Code(
    "model.set_adapter(model.active_adapters[0])",
    note="or call prepare_model_for_kbit_training before get_peft_model, and load an adapter with is_trainable=True",
)


class NothingTrainable(SplitRule):
    """Warns in a preflight, and words the finding that `monitor.outcome.updates` makes in a run.

    The first backward pass would fail, or with gradient checkpointing the run would finish and change nothing. So it is
    stopped before that pass, once its callbacks have had their turn.
    """

    severity = "error"

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        if census is not train or contract.weights.trainable:
            return None
        advice = self.advice(trainable=False, adapted=contract.weights.adapted)
        return Review(advice.problem, advice.fix)

    def advice(self, *, trainable: bool, adapted: bool) -> Advice:
        if trainable:
            problem = "the optimizer holds none of the parameters that are trainable, so the model will not change"
            return Advice(problem, NEW_OPTIMIZER)
        if adapted:
            how = "prepare_model_for_kbit_training after get_peft_model does that, and so does loading it for inference"
            return Advice(f"{_FROZEN}. Its adapter is frozen too: {how}", _ADAPTER)
        return Advice(_FROZEN, Code("model.requires_grad_(True)", note="or only the layers to train"))
