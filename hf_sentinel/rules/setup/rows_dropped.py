"""TRL or a framework dropped rows before training, because they were too long or seemed invalid.

The report lists them in `source_rows` for TRL, and by line in `sources` for LLaMA-Factory, ms-swift and Axolotl.

Fix: raise the length in the config, or shorten or mend the rows.
"""

from hf_sentinel.rules.kit import Advice, Contract, Setup, SetupRule, Words


class RowsDropped(SetupRule):
    """Finds the rows that TRL has dropped. `preflighting.losses` finds those that a framework has.

    The finding's `rows` is empty, since it indexes `trainer.train_dataset`, which lacks them.
    """

    def inspect(self, setup: Setup, contract: Contract) -> Advice | None:
        if setup.origin is None or not len(dropped := setup.origin.dropped):
            return None
        count, total = len(dropped), setup.origin.total
        problem = f"TRL dropped {count:,} of {total:,} rows ({count / total:.1%}), which leave it nothing to train on"
        fix = Words(f"raise {contract.length_setting or 'max_length in the config'}, or shorten these rows")
        return Advice(f"{problem} within max_length", fix, source_rows=dropped)
