"""No row has the end-of-sequence token among its labels, so the model never learns to stop.

Either none was appended, or it is also the pad token and the collator masks both.

Fix: append the EOS token, and use a separate pad token or a collator that keeps your labels.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, RowRule, Seen, Words, rows_where, tasks

_SHORTEST_BLOCK = 8


class EosNeverTarget(RowRule):
    """Any token at which the model's `generation_config` stops counts as an end token.

    Blocks of one length that are cut from a corpus need no end, and neither do answers of a single token.
    """

    explained_by = ("turn-end-not-trained",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        known = contract.task in tasks.GENERATE and contract.tokens.eos is not None
        return ["labels"] if known and chunk.has("labels", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        assert contract.tokens.eos is not None
        labels = chunk[column]
        # One target anywhere clears the split, so rows need not be told apart.
        ends = (contract.tokens.eos, *contract.stop_tokens)
        if any(end in labels.values[:8192] for end in ends) or any(labels.equals(end).any() for end in ends):
            return ()
        hits, pad = [Hit(np.arange(len(labels)))], contract.tokens.pad
        hits += rows_where(labels.count(~labels.equals(IGNORED)) <= 1, variant="one target at most")
        if contract.task == "causal-lm" and labels.longest >= _SHORTEST_BLOCK:
            partial = labels.holds(1, IGNORED) | labels.holds(-1, IGNORED) | (pad is not None and labels.holds(-1, pad))
            hits += rows_where((labels.lengths == labels.longest) & ~partial, variant=f"block of {labels.longest}")
        return hits

    def is_only_counted(self, variant: str) -> bool:
        return bool(variant)

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        endless = max((count for variant, count in counts.items() if variant), default=0)
        is_exempt = endless > 1 and endless >= min(0.9 * rows, rows - 1)
        return [""] if counts.get("") == rows and not is_exempt else ()

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        fix = "append tokenizer.eos_token to each text that the model is to write"
        if contract.tokens.pad == contract.tokens.eos:
            fix += "; as it is also the pad token, set the labels yourself and use DataCollatorForSeq2Seq"
        return Advice("no end-of-sequence token among the targets, so the model will not learn to stop", Words(fix))
