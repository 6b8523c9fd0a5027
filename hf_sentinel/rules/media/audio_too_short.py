"""A clip has fewer samples than the model needs.

Beside longer clips it is padded and passes, so it is an error only when a whole batch is too short.

Fix: drop very short clips.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, KeepRows, RowRule, Seen, cell, counted, rows_where


class AudioTooShort(RowRule):
    """The fewest samples are set by the model's convolutions, and in training by its time masking."""

    severity = "error"
    shapes_only = True
    explained_by = ("ctc-target-too-long",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["input_values"] if contract.fewest_samples and chunk.has("input_values", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        mode = "train" if chunk.training else "eval"
        return rows_where(
            chunk[column].lengths < contract.fewest_samples.get(mode, 0), certain=chunk.collated, variant=mode
        )

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return counted(chunk[column].lengths[row], "sample")

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        fewest = contract.fewest_samples[seen.variant]
        limit = f"at least {fewest:,} samples in {seen.variant} mode (measured)"
        return Advice(
            "audio too short for the model",
            KeepRows(f"len({cell(seen.stored)}) >= {fewest}", columns=[seen.stored]),
            limit,
        )
