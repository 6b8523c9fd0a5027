"""Trainer removes a column that your transform, collator or loss needs.

It keeps only the columns that the model's `forward` names.

Fix: set `remove_unused_columns=False`, and remove the unused columns yourself.
"""

from collections.abc import Iterator

from hf_sentinel.replay.trial import Change, Result, Trial
from hf_sentinel.report.fixes import DatasetEdit, Fix, Setting, Steps, quoted
from hf_sentinel.rules.kit import Advice, Contract, Experiment, FailedBatch, SetupRule, listed


class ColumnRemoved(SetupRule):
    """The finding is made when the first batch fails, and no longer fails in that way with the column kept."""

    severity = "error"

    def experiments(self, failed: FailedBatch, contract: Contract) -> Iterator[Experiment[Advice]]:
        """Put back each removed column that the error names, until the error names no further one."""

        def named(error: str) -> list[str]:
            return [name for name in failed.removed() if repr(name) in error]

        def error_of(result: Result) -> str:
            return result.failure.message if result.failure else ""

        kept, error = tuple[str, ...](), failed.error
        while more := [name for name in named(error) if name not in kept]:
            kept += tuple(more)
            error = error_of(failed.runner.run(Trial((), Change(columns=kept))))
        if not kept:
            return
        problem = f'Trainer removes {listed(map(quoted, kept))} from "{failed.split}", which your {failed.stage} needs'
        fix: Fix = Setting("remove_unused_columns", False)
        if unused := [name for name in failed.removed() if name not in kept and failed.keeps_all_or_none]:
            fix = Steps([fix, DatasetEdit(f"dataset.remove_columns({quoted(unused)})", columns=unused)], "; ")
        advice = Advice(f"{problem} ({failed.error})", fix)
        yield Experiment(Change(columns=kept), advice, lambda result: not named(error_of(result)))
