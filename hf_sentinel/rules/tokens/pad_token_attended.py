"""Padding is not masked out: `attention_mask` is 1 on pad tokens, or is missing.

The model attends to the padding, and so behaves differently on unpadded input later.

Fix: keep the mask that the tokenizer returns, or store rows unpadded and let the collator pad.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.report.fixes import MapColumn, cell
from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, Ragged, RowRule, Seen, rows_where, values_where


class PadTokenAttended(RowRule):
    """Where the pad token is also the end, start or unknown token, only a run of three at either end counts.

    Under a causal model, padding after the last target reaches no loss, and packers leave it unmasked on purpose. That
    counts only in stored rows whose neighbours do mask theirs.
    """

    explained_by = ("length-mismatch", "token-out-of-vocab", "mask-not-binary")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if contract.tokens.pad is None or not chunk.has("input_ids", depth=1):
            return []
        # A pack is masked by its positions, or by a mask with an entry for each pair of tokens.
        masked_otherwise = chunk.has("position_ids") or chunk.has("attention_mask") or "attention_mask" in chunk.others
        return ["input_ids"] if chunk.has("attention_mask", depth=1) or not masked_otherwise else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        tokens = contract.tokens
        assert tokens.pad is not None
        masked = chunk.has("attention_mask", depth=1)
        ids, mask = chunk.lined_up(column, "attention_mask") if masked else (chunk[column], None)
        if tokens.pad not in (tokens.eos, tokens.bos, tokens.unknown):
            flags = ids.equals(tokens.pad)
            flags = flags > mask.equals(0) if mask and flags.any() else flags
            if flags.any() and (reach := self._reach(ids, mask, chunk, contract)) is not None:
                flags = flags & (np.arange(flags.size) < np.repeat(ids.offsets[:-1] + reach, ids.sizes))
            return values_where(ids, flags)
        at_end, at_start = (self._run(ids, mask, tokens.pad, run) for run in ((-1, -2, -3), (0, 1, 2)))
        if at_end.any() and (reach := self._reach(ids, mask, chunk, contract)) is not None:
            at_end &= reach > ids.sizes - 2  # The first of the three may be the real end token.
        return rows_where(at_end | at_start)

    def _reach(self, ids: Ragged, mask: Ragged | None, chunk: Chunk, contract: Contract) -> np.ndarray | None:
        """Return how many tokens of each row matter to the loss, or None if all of them do."""
        if contract.task != "causal-lm" or not chunk.has("labels", depth=1):
            return None
        if mask and mask.occurrences(0) and not chunk.collated:
            return None
        labels = chunk["labels"]
        targets = np.concatenate([[-1], np.flatnonzero(~labels.equals(IGNORED))])
        last = targets[np.searchsorted(targets, labels.offsets[1:]) - 1]
        return np.maximum(last + 1 - labels.offsets[:-1], 0)

    def _run(self, ids: Ragged, mask: Ragged | None, pad: int, positions: tuple[int, ...]) -> np.ndarray:
        found = np.ones(len(ids), bool)
        for position in positions:
            if found.any():
                found &= ids.holds(position, pad) & (mask.holds(position, 1) if mask else True)
        return found

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        ids, tokens = cell(seen.stored), contract.tokens
        mask = f"[int(v != {tokens.pad}) for v in {ids}]"
        if tokens.pad in (tokens.eos, tokens.bos):  # The first of a run is a real end token, or its last a start token.
            neighbours = f"{ids}[1:2] + {ids}" if tokens.pad == tokens.eos else f"{ids}[1:] + {ids}[-2:]"
            mask = f"[int(not v == beside == {tokens.pad}) for v, beside in zip({ids}, {neighbours})]"
        return Advice("padding that the model attends to", MapColumn("attention_mask", mask, columns=[seen.stored]))

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        return "no pad token is known" if "input_ids" in columns and contract.tokens.pad is None else None
