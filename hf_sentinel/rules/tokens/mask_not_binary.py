"""`attention_mask` holds a value other than 0 and 1, which can distort positions or attention.

Often the mask was padded with the pad id or -100. Some packing code numbers its documents this way on purpose.

Fix: write 1 for tokens and 0 for padding.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, MapColumn, RowRule, Seen, cell, values_where


class MaskNotBinary(RowRule):
    """Some models read such a value as 1. In others it shifts the positions, or takes all the attention."""

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return [
            name for name in ("attention_mask", "decoder_attention_mask") if chunk.has(name) and chunk[name].depth < 3
        ]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        mask = chunk[column]
        if mask.values.dtype.kind == "f":
            return values_where(mask, ~(mask.equals(0) | mask.equals(1)))
        return values_where(mask, mask.outside(0, 2))

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        return Advice(
            "a mask value other than 0 and 1", MapColumn(seen.stored, f"[int(v > 0) for v in {cell(seen.stored)}]")
        )
