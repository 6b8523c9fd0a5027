"""A row has a different number of choices, channels or end tokens than most, and fails in a batch with them.

With multiple choice, the collator may silently drop choices instead. An extra end token usually comes from `</s>` in
the text.

Fix: pad the choices to one number, convert the images to RGB, or tokenize with `split_special_tokens=True`.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.report.fixes import KeepRows, MapColumns, cell, quoted
from hf_sentinel.rules.kit import CONVERT_IMAGES, Advice, Chunk, Contract, Hit, RowRule, Seen, counted

_END = "end token"


class OddRowOut(RowRule):
    """Each row would pass alone, so it is reported only where a batch that the run will draw fails or loses choices.

    BART's and T5's classifiers want as many end tokens in every row. `DataCollatorForMultipleChoice` cuts each row's
    choices to the number that the batch's first row has.
    """

    severity = "error"
    compares_rows = True
    explained_by = ("feature-shape-mismatch", "end-token-missing")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if chunk.has("input_ids", depth=1):
            return ["input_ids"] if "uneven-end-tokens" in contract.rejects else []
        stacked = {"input_ids": 2, "pixel_values": 3} if contract.model and not chunk.collated else {}
        return [name for name, depth in stacked.items() if chunk.has(name, depth=depth)][:1]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        if values.shapes is None:
            noun, counts = _END, values.count(values.equals(contract.end_token or 0))
        else:
            noun, counts = "choice" if column == "input_ids" else "channel", values.shapes[:, 0]
        groups = {counted(count, noun): np.flatnonzero(counts == count) for count in np.unique(counts[counts > 0])}
        sizes = {variant: len(rows) for variant, rows in groups.items()}
        # A batch is judged as it is. In a split, the majority is known only once all pieces are counted.
        variants = self.worth_reporting(sizes, len(values)) if chunk.collated else groups
        return [Hit(groups[variant], variant=variant) for variant in variants]

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        order = sorted(counts, key=lambda variant: (-counts[variant], len(variant), variant))
        tied = len(order) > 1 and counts[order[0]] == counts[order[1]] and _END not in order[0]
        return () if tied else order[1:]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = f"{seen.variant}, unlike most, and rows that differ in this fail in a batch together"
        problem += ", or lose choices" * (seen.column == "input_ids" and seen.depth == 2)
        if seen.depth == 1:
            end, ids = contract.end_token, cell(seen.stored)
            kept = f"[v for v, token in zip(row[name], {ids}[:-1]) if token != {end}] + row[name][-1:]"
            note = "or tokenize with split_special_tokens=True"
            return Advice(problem, MapColumns(kept, columns=seen.siblings, note=note))
        if seen.column == "input_ids":
            counts = f"len(dataset[i][{quoted(seen.stored)}]) for i in range(len(dataset))"
            usual = f"import statistics; usual = statistics.mode({counts}); "
            note = "or give each row as many choices, with empty ones to fill up"
            condition = f"len({cell(seen.stored)}) == usual"
            return Advice(problem, KeepRows(condition, columns=[seen.stored], preamble=usual, note=note))
        return Advice(problem, CONVERT_IMAGES)
