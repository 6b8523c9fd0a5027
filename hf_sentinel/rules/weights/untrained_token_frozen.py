"""A token in the labels has an untrained embedding, and the embedding table or the head is frozen.

This is usual with LoRA on a base model that was given a chat template or new tokens. If it is the end token, the model
never learns to stop.

Fix: add both layers to `modules_to_save`, or start from a checkpoint that has learnt these tokens.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.report.fixes import AlsoSave, Code, Fix, quoted
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, listed, values_where


class UntrainedTokenFrozen(RowRule):
    hinders_learning = True
    explained_by = ("padding-in-labels", "label-out-of-range")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        suspects = any(table.untrained for table in contract.weights.tables)
        return (
            ["labels"] if suspects and chunk.has("labels", depth=1) and chunk["labels"].values.dtype.kind == "i" else []
        )

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        if not chunk.training:
            return ()
        labels, valid = chunk[column], contract.ranges.get(column)
        untrained = np.concatenate([np.array(table.untrained or (), np.int64) for table in contract.weights.tables])
        flags = np.isin(labels.values, untrained, kind="table")
        if valid and valid.skips_first:
            flags[labels.starts] = False
        if (eos := contract.tokens.eos) is not None and eos in untrained and (ends := flags & labels.equals(eos)).any():
            flags &= ends | np.repeat(labels.count(ends) == 0, labels.sizes)  # Point at the token that matters most.
        return values_where(labels, flags)

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        return counts if counts[""] >= rows / 100 else ()

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        weights, ids = contract.weights, sorted(map(int, seen.values))
        table = next(table for table in weights.tables[::-1] if not set(ids).isdisjoint(table.untrained or ()))
        ends = contract.tokens.eos in ids
        what = f"the end token (id {contract.tokens.eos}) as a target" if ends else f"a target token (id {listed(ids)})"
        effect = "cannot learn to stop" if ends and table.is_head else "cannot tell it from others"
        problem = f"{what}, whose row in {quoted(table.name)} is untrained and frozen, so the model {effect}"
        limit = f"{len(table.untrained or ()):,} of its rows are zero, its mean, or the same as another"
        if weights.adapted:
            names = [table.name for table in weights.tables]
            fix: Fix = AlsoSave(names, ", with ensure_weight_tying=True" * weights.tied)
        else:
            ends_of_model = ("output" if table.is_head else "input" for table in weights.tables)
            fix = Code("; ".join(f"model.get_{end}_embeddings().requires_grad_(True)" for end in ends_of_model))
        return Advice(problem, fix, limit)

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        unread = any(table.untrained is None for table in contract.weights.tables)
        return "a frozen table is sharded, quantized or offloaded" if unread else None
