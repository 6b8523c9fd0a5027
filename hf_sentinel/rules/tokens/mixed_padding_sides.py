"""Some rows are padded on the left and others on the right.

A classifier that reads the first or last token may then read padding, and absolute positions differ between rows.

Fix: tokenize everything with one `padding_side`, or store rows unpadded.
"""

from collections.abc import Iterable, Mapping

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Setting, rows_where


class MixedPaddingSides(RowRule):
    compares_rows = True
    explained_by = ("mask-all-zero", "mask-has-holes")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["attention_mask"] if chunk.has("attention_mask", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        if not chunk[column].occurrences(0):
            return ()
        left, right = chunk[column].holds(0, 0), chunk[column].holds(-1, 0)
        return [*rows_where(left, variant="left"), *rows_where(right & ~left, variant="right")]

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        return sorted(counts, key=lambda side: (counts[side], side))[: len(counts) - 1]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        other = "right" if seen.variant == "left" else "left"
        return Advice(
            f"padding on the {seen.variant}, while others have it on the {other}",
            Setting("padding_side", other, "tokenizer", note="and tokenize again"),
        )
