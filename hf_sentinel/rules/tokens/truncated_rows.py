"""Rows stop at exactly the same length, so they were probably cut there.

The end of the text is lost, often with the answer or the EOS token. That may be acceptable when you classify long
documents.

Fix: raise `max_length`, or split long texts.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.frameworks import length_setting
from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, RowRule, Seen, Words, quoted, rows_where, tasks

_REACH = "up to "
"""This variant marks each piece's longest row, since rows were not cut at a length that another row exceeds."""


class TruncatedRows(RowRule):
    """Looks for a round length that no row exceeds, and that is more common than the four just below it together.

    Packs, blocks of one length and the windows of question answering are exempt. Under a framework,
    `preflighting.losses` reports even one row, if its line has text that its ids lack.
    """

    compares_rows = True
    explained_by = (
        "sequence-too-long",
        "pad-token-attended",
        "padding-in-labels",
        "mask-not-binary",
        "answer-truncated",
    )

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        packed = contract.packs_rows or chunk.has("seq_lengths") or chunk.has("position_ids")
        if chunk.collated or packed or contract.task == "question-answering":
            return []
        names = ["input_ids", "labels"] if contract.task in tasks.SEPARATE_LABELS else ["input_ids"]
        return [name for name in names if chunk.has(name, depth=1)]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        longest = values.longest
        if longest < 16:
            return ()
        reach = Hit(np.array([values.lengths.argmax()]), variant=f"{_REACH}{longest}")
        if longest % 8 and longest % 10 and longest != contract.tokens.max_length:
            return [reach]
        if contract.cut_length not in (None, longest) or 200 * (values.lengths == longest).sum() < len(values):
            return [reach]
        masked = column == "input_ids" and chunk.has("attention_mask")
        padding, pad = (chunk["attention_mask"], 0) if masked else (values, IGNORED)
        # Padding is counted only up to five tokens at each end, which tells a nearly full row from a short one.
        short_by = (
            longest - values.lengths + sum(padding.holds(end, pad) for end in (0, 1, 2, 3, 4, -1, -2, -3, -4, -5))
        )
        near = (short_by > 0) & (short_by < 5)
        return [reach, *rows_where(short_by == 0, variant=str(longest)), *rows_where(near, variant=f"near {longest}")]

    def is_only_counted(self, variant: str) -> bool:
        return not variant.isdecimal()

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        blocks = min(0.98 * rows, rows - 1)  # A corpus that is cut into blocks leaves a remainder.
        longest = max(int(variant.split()[-1]) for variant in counts)
        fewest = max(3, 0.01 * rows, counts.get(f"near {longest}", 0) + 1)
        return [str(longest)] if fewest <= counts.get(str(longest), 0) < blocks else []

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = f"exactly {int(seen.variant):,} tokens in {quoted(seen.stored)} and were probably cut there"
        return Advice(problem, Words(f"raise {length_setting('max_length')}, or split long texts"))
