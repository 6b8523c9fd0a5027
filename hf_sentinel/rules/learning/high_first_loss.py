"""A pretrained language model starts at the loss of a blind guess, and does not soon recover.

That loss is the logarithm of the vocabulary's size. Usually the ids come from another tokenizer, or some weights were
not loaded. It is expected if the model has never seen this kind of data.

Fix: use the model's own tokenizer, and read what `from_pretrained` logged.
"""

from hf_sentinel.rules.kit import Advice, Rule, Words, quoted
from hf_sentinel.rules.learning import Circumstances


class HighFirstLoss(Rule):
    def advice(self, loss: float, guess: float, foreign: str, run: Circumstances) -> Advice:
        """`foreign` is the name of the tokenizer, if that differs from the model's."""
        problem = f"the loss began at {loss:.3g}, though a blind guess gives {guess:.3g} and this model is pretrained"
        own = f"AutoTokenizer.from_pretrained({quoted(run.checkpoint_name or 'NAME')})"
        if foreign:
            cause = f"the tokenizer is that of {quoted(foreign)}, and not the model's own"
            return Advice(f"{problem}. Likeliest cause: {cause}", Words(f"tokenize the rows with {own}"))
        return Advice(
            f"{problem}. Likeliest cause: the ids come from another tokenizer, or some weights were not loaded",
            Words(f"see that the rows decode to your text with {own}, and read the report of from_pretrained"),
        )
