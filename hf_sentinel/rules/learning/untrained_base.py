"""Most of the model is frozen and was never trained, so the adapter or head is fitted to random features.

Usually the model was built with `from_config`, which loads no weights. That may be intended in a test.

Fix: load the base with `from_pretrained`.
"""

from hf_sentinel.rules.kit import Advice, Rule, Words, quoted
from hf_sentinel.rules.learning import Circumstances


class UntrainedBase(Rule):
    """Words the finding that `monitor.outcome.learning` makes. Sharded models are not read.

    A small model whose config was built in code may be a test, so it is reported only if its loss stays near a blind
    guess.
    """

    def advice(self, run: Circumstances) -> Advice:
        trained = "the adapter" if run.adapted else "what trains"
        name = quoted(run.checkpoint_name) if run.checkpoint_name else "NAME"
        return Advice(
            f"the frozen base has random weights: pretrained ones were never loaded, so {trained} can learn little",
            Words(f"build it with {run.model_class}.from_pretrained({name}); from_config() and a config load nothing"),
        )
