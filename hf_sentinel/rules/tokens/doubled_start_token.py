"""A sequence starts with its start token twice, which the model will not see at inference.

Either the chat template and the tokenizer both added it, or the labels begin with a token that the decoder adds itself,
as Whisper's does.

Fix: tokenize templated text with `add_special_tokens=False`, or strip that token from the labels.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, MapColumn, RowRule, Seen, Words, cell


class DoubledStartToken(RowRule):
    explained_by = ("pad-token-attended",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        tokens = contract.tokens
        starts = {"input_ids": tokens.bos if tokens.bos != tokens.pad else None}
        if contract.decoder_start not in (tokens.pad, tokens.eos) and not chunk.has("decoder_input_ids"):
            starts["labels"] = contract.decoder_start
        return [name for name, start in starts.items() if start is not None and chunk.has(name, depth=1)]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        start = contract.decoder_start if column == "labels" else contract.tokens.bos
        assert start is not None
        doubled = chunk[column].holds(0 if column == "labels" else 1, start)
        if not doubled.any():
            return ()
        doubled &= chunk[column].holds(0, start)
        if column == "input_ids" and chunk.has("attention_mask", depth=1):  # It may serve as padding on the left.
            doubled &= ~chunk["attention_mask"].holds(0, 0)
        return [Hit(np.flatnonzero(doubled), np.zeros(doubled.sum(), np.int64))]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.column == "labels":
            problem = (
                "labels that begin with the start token, which the decoder adds again unless the collator strips it"
            )
            labels = cell(seen.stored)
            return Advice(problem, MapColumn(seen.stored, f"{labels}[{labels}[0] == {contract.decoder_start} :]"))
        return Advice("the start token twice", Words("tokenize templated text with add_special_tokens=False"))
