"""Trained weights will be missing from the saved model, or will not load back.

An adapter is saved without the layers that you unfroze by hand, and without any change to its base. A second
`get_peft_model`, or your own call of `torch.compile`, changes the saved names. `from_pretrained` does not rebuild a
layer that you attached or replaced. Under sharding or your own `save_model`, a checkpoint may be partial.

Fix: the finding names the cause and the change to make.
"""

from collections.abc import Sequence
from pathlib import Path

from hf_sentinel.rules.kit import Advice, AlsoSave, Code, Rule, Setting, Words, counted, listed, quoted

_NEEDS_ITS_OWN_CLASS = Words("build the layer in a subclass's __init__, or ask for it in from_pretrained(...)")


class WeightsNotSaved(Rule):
    """Names the findings that `monitor.outcome.saving` makes.

    Most causes are found before the first update. The index of the first checkpoint is checked too.
    """

    def left_out(self, names: Sequence[str], layers: Sequence[str]) -> Advice:
        """`layers` are those to save beside an adapter, and are empty if there is none."""
        problem = f"{_some(names)} will not be saved" + " with the adapter" * bool(layers)
        fix = AlsoSave(layers, ", in place of unfreezing them by hand")
        unfiltered = "remove the code that replaces or filters model.state_dict, which must return every trained tensor"
        return Advice(problem, fix if layers else Words(unfiltered))

    def statistics_left_out(self, layers: Sequence[str]) -> Advice:
        problem = f"training changes the running statistics of {counted(len(layers), 'batch norm')} "
        problem += f"({listed(layers, 3)}), which will not be saved with the adapter"
        return Advice(problem, Words("add those layers to modules_to_save in the adapter's config"))

    def base_changed(self, layers: Sequence[str], base: str, folder: Path) -> Advice:
        problem = f"the frozen base differs from {quoted(base)} in {listed(layers, 3)}, as after an adapter is merged, "
        code = f"model.save_pretrained(model_path := {quoted(str(folder))}); model.name_or_path = model_path"
        fix = Code(code, note="before the adapter is added")
        return Advice(f"{problem}so the saved adapter will be loaded onto other weights than it was trained on", fix)

    def wrapped_twice(self, example: str) -> Advice:
        problem = "the adapter will not load back: PEFT has wrapped the model twice, so the saved names, such as "
        fix = Words("call get_peft_model once, and not at all if the trainer is given a peft_config")
        return Advice(f"{problem}{quoted(example)}, match no layer of the base model", fix)

    def compiled(self, names: Sequence[str], example: str) -> Advice:
        fix = Setting("torch_compile", True, note="in place of calling torch.compile yourself")
        return Advice(_misnamed(names, example, "torch.compile"), fix)

    def wrapped(self, names: Sequence[str], example: str) -> Advice:
        fix = Code("model = model.module", note="Trainer wraps the model by itself")
        return Advice(_misnamed(names, example, "a wrapper"), fix)

    def not_rebuilt(self, names: Sequence[str], kind: str) -> Advice:
        problem = f"{_some(names)} will not load back, as {kind}.from_pretrained builds no such layer"
        return Advice(f"{problem}, or one of another shape", _NEEDS_ITS_OWN_CLASS)

    def lacking(self, checkpoint: str, names: Sequence[str], *, sharded: bool) -> Advice:
        gather = "gather the weights on every rank as they are saved: see stage3_gather_16bit_weights_on_model_save "
        gather += "for DeepSpeed, and FULL_STATE_DICT for FSDP"
        fix = Words(gather if sharded else "see that the code which saves the model writes every trained tensor")
        return Advice(f"{checkpoint} lacks {_some(names)}", fix)

    def not_loaded(self, checkpoint: str, names: Sequence[str]) -> Advice:
        problem = f"Trainer found nothing in {checkpoint} for {_some(names)}, so the resumed run trains them afresh"
        return Advice(problem, Words("build and wrap the model as the first run did, or load it from that folder"))

    def outputs_differ(self, loader: str, share: float) -> Advice:
        problem = f"after {loader} the saved model gives other outputs than the trained one, "
        fix = Words("save every layer that is new or changed, for example with modules_to_save in an adapter's config")
        return Advice(f"{problem}by {share:.0%} of their size", fix)

    def does_not_load(self, loader: str, error: str) -> Advice:
        return Advice(f"{loader} fails on the saved model: {error}", _NEEDS_ITS_OWN_CLASS)


def _some(names: Sequence[str]) -> str:
    return f"{counted(len(names), 'trained tensor')} ({listed(names, 3)})"


def _misnamed(names: Sequence[str], example: str, cause: str) -> str:
    tensors = counted(len(names), "trained tensor")
    return f"{tensors} will not load back, as {cause} adds to their names, such as {quoted(example)}"
