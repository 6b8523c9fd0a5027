"""Saving the model will fail.

Usual causes are one tensor under two names, an invalid generation config, and a config value that JSON cannot hold. It
is an error if the run is certain to write a checkpoint.

Fix: mend what the quoted error names.
"""

from collections.abc import Sequence

from hf_sentinel.rules.kit import Advice, Code, Fix, Rule, Words, listed


class SaveFails(Rule):
    """Names the finding that `monitor.outcome.saving` makes before step 1."""

    severity = "error"

    def advise(
        self, part: str, error: str, aliases: Sequence[str], cure: str | None, *, scheduled: bool, certain: bool
    ) -> Advice:
        """`aliases` are the names of a tensor that has too many, and `cure` is code with which the save has passed."""
        save = "the first save" if scheduled else "trainer.save_model()"
        problem = f"{save} will fail on the {part}: {error}"
        fix: Fix = Words(f"mend what the error names in the {part}")
        if cure:
            fix = Code(cure)
        elif aliases:
            fix = Words(f"keep one of the names {listed(aliases)}, and make any other a property that returns it")
        return Advice(problem, fix, certain=certain)
