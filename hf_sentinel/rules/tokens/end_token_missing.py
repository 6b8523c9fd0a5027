"""A row has no end token, which the classifiers of BART and T5 need.

It was tokenized with `add_special_tokens=False`, or cut after tokenizing.

Fix: let the tokenizer add its special tokens and do the truncation.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import Advice, Chunk, Contract, DatasetEdit, Hit, RowRule, Seen, cell, rows_where


class EndTokenMissing(RowRule):
    severity = "error"

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["input_ids"] if contract.end_token is not None and chunk.has("input_ids", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        return rows_where(chunk[column].count(chunk[column].equals(contract.end_token or 0)) == 0)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        end, ids = contract.end_token, cell(seen.stored)
        longer = [f'"{name}": row["{name}"] + row["{name}"][-1:]' for name in seen.siblings if name != seen.stored]
        added = ", ".join([f'"{seen.stored}": {ids} + [{end}]', *longer])
        fix = DatasetEdit(f"dataset.map(lambda row: row if {end} in {ids} else {{{added}}})", columns=seen.siblings)
        return Advice(f"no end token ({end}), at which this model's classifier reads its answer", fix)
