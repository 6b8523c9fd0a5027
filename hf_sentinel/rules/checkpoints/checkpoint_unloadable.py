"""A rehearsal saved a checkpoint, and Trainer could not resume from it.

The run will finish only if nothing interrupts it.

Fix: mend what the error names, such as an object in the optimizer's state that `torch.load` refuses.
"""

from hf_sentinel.rules.kit import Rule, Words

FIX = Words("mend what the error names, or an interrupted run will have to begin again")


class CheckpointUnloadable(Rule):
    """Names the finding that `rehearsal.saving` makes in a rehearsal."""
