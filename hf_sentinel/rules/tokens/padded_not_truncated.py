"""Most rows are padded to one length and a few are longer, so the collator cannot stack them.

`padding="max_length"` does not cut a row.

Fix: tokenize with `truncation=True` as well, or with a `max_length` that holds the longest row.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, RowRule, Seen, Words, quoted, rows_where


class PaddedNotTruncated(RowRule):
    """With a collator, a longer row is reported only if a batch that the run will draw fails."""

    severity = "error"
    compares_rows = True
    explained_by = ("sequence-too-long", "length-mismatch")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if chunk.collated:
            return []
        names = ["input_ids"] * chunk.has("input_ids", "attention_mask", depth=1)
        return names + ["labels"] * (chunk.has("labels", depth=1) and not (names and "labels" in contract.aligned))

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        if values.smallest == values.longest:
            return ()
        longer = values.sizes > values.smallest
        padding, pad = (values, IGNORED) if column == "labels" else (chunk["attention_mask"], 0)
        if 4 * longer.sum() > len(values):
            return ()
        padded = padding.holds(0, pad) | padding.holds(-1, pad)
        if not padded.any() or (padded & longer).any():  # Then rows were padded in groups, each to its own length.
            return ()
        return rows_where(longer, variant=str(values.smallest))

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return f"{chunk[column].sizes[row]:,} tokens"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = f"more tokens in {quoted(seen.stored)} than the {int(seen.variant):,} to which the others are padded"
        return Advice(problem, Words("tokenize with truncation=True too, or with a max_length that holds these rows"))
