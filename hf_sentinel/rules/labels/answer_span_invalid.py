"""An answer span starts below 0, ends before it starts, or lies beyond the input.

Nothing fails, but the row teaches a wrong answer or none. Often the positions are character offsets, or were computed
before truncation.

Fix: convert to token positions after truncating, and use 0 for both when the answer is cut off.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.columns import SPAN_COLUMNS
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, KeepRows, RowRule, Seen, Words, counted, values_where


class AnswerSpanInvalid(RowRule):
    """In the loss a negative position trains as position 0, and one beyond the input is ignored."""

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["end_positions"] if chunk.has(*SPAN_COLUMNS, depth=0) and chunk.has("input_ids", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        start, end = chunk.lined_up(*SPAN_COLUMNS)
        tokens = np.repeat(chunk["input_ids"].lengths, end.sizes)
        return values_where(end, (start.values < 0) | (end.values < start.values) | (end.values >= tokens))

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        start, end = (chunk[name].row(row)[0] for name in SPAN_COLUMNS)
        return f"span {start} to {end} in {counted(chunk['input_ids'].lengths[row], 'token')}"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = "an answer span that is reversed or outside the input"
        if seen.faulty > max(seen.total / 2, 4):
            fix = Words("these may be character offsets; turn them into token positions with encoding.char_to_token")
            return Advice(problem, fix)
        condition = '0 <= row["start_positions"] <= row["end_positions"] < len(row["input_ids"])'
        return Advice(problem, KeepRows(condition, columns=[*SPAN_COLUMNS, "input_ids"]))
