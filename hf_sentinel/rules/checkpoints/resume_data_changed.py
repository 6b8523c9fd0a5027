"""The resumed run will repeat some rows and miss others.

Trainer finds its place in the data by counting steps. That goes wrong if the number of rows in a step, the dataset's
length or the seed has changed.

Fix: keep the dataset, the seed, and the product of batch size, accumulation steps and devices as they were.
"""

from collections.abc import Sequence

from hf_sentinel.report.fixes import option
from hf_sentinel.rules.kit import Advice, Fix, Rule, Words


def same_dataset() -> Fix:
    return Words(
        f"resume on the unchanged dataset, and leave bad rows out with {option('on_bad_row', 'skip')}\n"
        "for new data, load the checkpoint as the model and do not resume"
    )


class ResumeDataChanged(Rule):
    """Names the finding that `monitor.outcome.resuming` makes as training begins.

    A change that keeps the rows of each step gets no warning, and neither does `ignore_data_skip`.
    """

    def advise(self, name: str, changes: Sequence[str], epochs: tuple[float, float] | None, fix: Fix) -> Advice:
        """`epochs` holds where the checkpoint stopped and where the run goes on, if these differ."""
        effect = "the epoch is reshuffled, so some rows will repeat and others be missed"
        if epochs:
            effect = f"the run goes on from epoch {epochs[1]:.3g} and not {epochs[0]:.3g}, so rows repeat or are missed"
        return Advice(f"since {name}, {' and '.join(changes)}: {effect}", fix)

    def in_stream(self, name: str, changes: Sequence[str], rows: tuple[int, int], fix: Fix) -> Advice:
        effect = f"the run skips {rows[1]:,} rows of the stream and not {rows[0]:,}, so rows repeat or are missed"
        return Advice(f"since {name}, {' and '.join(changes)}: {effect}", fix)
