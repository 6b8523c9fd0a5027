"""A newly initialised layer, usually a pooler, is frozen and is not saved with the adapter.

The adapter learns to work with that layer's random weights, and the loaded model gets different ones.

Fix: name the layer in `modules_to_save`.
"""

from collections.abc import Sequence

from hf_sentinel.rules.kit import Advice, AlsoSave, Rule, listed, quoted


class NewLayerNotSaved(Rule):
    """Names the finding that `monitor.outcome.saving` makes in the first step.

    A new layer that the loss does not use gets no warning, so this is said after the first batch, before any update.
    """

    def advise(self, layers: Sequence[str]) -> Advice:
        subject = f"{listed(map(quoted, layers), 3)} {'is' if len(layers) == 1 else 'are'}"
        problem = f"{subject} newly initialised, but neither trained nor saved with the adapter, "
        return Advice(f"{problem}so the loaded model will have other random weights there", AlsoSave(layers))
