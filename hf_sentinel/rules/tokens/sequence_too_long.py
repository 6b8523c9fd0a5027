"""A row has more tokens, or more decoder labels, than the model has positions or `--max-length` allows.

The model's limit is measured, and may differ from its config: RoBERTa declares 514 and takes 512, while Llama and T5
have no hard limit.

Fix: truncate or split long inputs. Drop long transcripts, since a cut one no longer matches its audio.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.data.columns import RowFields
from hf_sentinel.report.fixes import Fix, KeepRows, MapColumns, Words, cell
from hf_sentinel.rules.kit import ANY_VALUE, Advice, Chunk, Contract, Hit, Length, Ragged, Range, RowRule, Seen

_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids")
"""A collator joins each of these to the prompt, as `input_ids`."""


class SequenceTooLong(RowRule):
    """Packed rows are judged by their `position_ids` or `seq_lengths`, where the model allows.

    A cut keeps the closing special token, except for a causal model, which would learn to stop in mid-sentence.
    """

    severity = "error"
    bounds = "lengths"

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        names = [name for name in chunk.columns if chunk[name].depth]
        return [name for name in names if (length := _length(name, contract)) and length.limit]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        length = _length(column, contract)
        assert length and length.limit
        if column in _ANSWERS:
            prompts = _prompt_lengths(column, chunk)
            rows = np.flatnonzero(prompts + chunk[column].lengths > length.limit)
            return [Hit(rows, np.maximum(length.limit - prompts[rows], 0), length.certain)]
        if chunk[column].longest <= length.limit:
            return ()
        over = self._counted(column, chunk, length) > length.limit
        if length.padded_limit:
            over |= chunk[column].lengths > length.padded_limit
        rows = np.flatnonzero(over)
        return [Hit(rows, np.full(len(rows), length.limit), length.certain)]

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range | None:
        length = contract.lengths.get(column)
        return ANY_VALUE if length and chunk[column].longest <= (length.limit or 0) else None

    def _counted(self, column: str, chunk: Chunk, length: Length) -> np.ndarray:
        """Return how many positions each row takes up."""
        ids = chunk[column]
        if column == "input_ids" and length.lifted_by_positions and chunk.has("position_ids"):
            return chunk["position_ids"].largest() + 1
        if column == "input_ids" and chunk.has("seq_lengths", depth=1):
            return chunk["seq_lengths"].largest()
        if length.counts == "unpadded" and length.pad is not None:
            return _most_per_sequence(ids, ~ids.equals(length.pad))
        if length.counts == "attended" and chunk.has("attention_mask", depth=ids.depth):
            return _most_per_sequence(chunk["attention_mask"], ~chunk["attention_mask"].equals(0))
        return ids.lengths

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        length, tokens = _length(column, contract), chunk[column].lengths[row] + _prompt_lengths(column, chunk)[row]
        assert length
        return f"{tokens:,} tokens, limit {length.limit:,}"

    def marked(self, column: str, first: int | None, row: RowFields, contract: Contract) -> Iterable[int]:
        return () if first is None else range(first, len(row[column]))

    def repaired(self, record: RowFields, roles: Mapping[str, str], contract: Contract) -> RowFields:
        """Cut the row. Labels of their own length stay whole, since a cut transcript no longer matches its audio."""
        ids, length = record.get(roles.get("input_ids", "")), contract.lengths.get("input_ids")
        cuttable = contract.task != "question-answering" and contract.image_token is None and "seq_lengths" not in roles
        if not (cuttable and ids and length and length.limit and len(ids) > length.limit):
            return {}
        mask = record.get(roles.get("attention_mask", "")) or [1] * len(ids)
        attended = [index for index, seen in enumerate(mask[: len(ids)]) if seen] or [0]
        start = min(attended[0], len(ids) - length.limit)  # Left padding goes first.
        kept = list(range(start, start + length.limit))
        if attended[-1] > kept[-1] and contract.task != "causal-lm":
            kept[-1] = attended[-1]  # An encoder expects its closing token; a cut text has not really ended.
        own_length = [name for role, name in roles.items() if role.startswith("decoder_")]
        own_length += [] if "labels" in contract.aligned else [roles.get("labels", "")]
        return {
            name: [value[index] for index in kept]
            for name, value in record.items()
            if isinstance(value, list) and len(value) == len(ids) and name not in own_length
        }

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        length = _length(seen.column, contract)
        assert length and length.limit
        limit = f"{length.limit:,} tokens; {length.source}"
        fix: Fix = KeepRows(f"len({cell(seen.stored)}) <= {length.limit}", columns=[seen.stored])
        if seen.column in _ANSWERS:
            both = f'len(row.get("prompt_ids", ())) + len({cell(seen.stored)})'
            fix = KeepRows(f"{both} <= {length.limit}", columns=["prompt_ids", seen.stored])
        beyond = "more tokens than the length that was given" if length.given else ""
        if beyond and contract.length_setting:
            return Advice(
                beyond,
                Words(f"shorten these rows, or cut them with {contract.length_setting}", ", or drop them"),
                limit,
            )
        if contract.length_setting:
            words = f"set {contract.length_setting} to {length.limit} or less"
            fix = Words(words, as_settings={"data.length": length.limit})
            return Advice("more tokens than the model has positions", fix, limit)
        if seen.column != "input_ids":
            what = "labels than the decoder has positions" if seen.column == "labels" else "tokens than the model takes"
            return Advice(beyond or f"more {what}", fix, limit)
        if seen.depth == 1 and contract.task != "question-answering" and not contract.tokens_per_image:
            fix = MapColumns(_cut(seen, contract, length.limit), columns=seen.siblings)
        return Advice(beyond or "more tokens than the model has positions", fix, limit)

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        if not contract.lengths and not contract.measured and {"input_ids", "input_features"} & set(columns):
            return "no length limit is known (--model or --max-length)"
        return None


def _cut(seen: Seen, contract: Contract, limit: int) -> str:
    """Return Python that cuts `row[name]` to the limit. The closing token is the last one before any padding."""
    if contract.task == "causal-lm":
        return f"row[name][:{limit}]"
    end = f'max(sum(row["attention_mask"]), {limit})' if "attention_mask" in seen.siblings else ""
    return f"row[name][:{limit - 1}] + row[name][{limit - 1}:{end}][-1:]"


def _length(column: str, contract: Contract) -> Length | None:
    joined = column in _ANSWERS and column not in contract.depths
    return contract.lengths.get("input_ids" if joined else column)


def _prompt_lengths(column: str, chunk: Chunk) -> np.ndarray:
    follows = column in _ANSWERS and chunk.has("prompt_ids", depth=1)
    return chunk["prompt_ids"].lengths if follows else np.zeros(len(chunk[column]), np.int64)


def _most_per_sequence(column: Ragged, flags: np.ndarray) -> np.ndarray:
    if column.depth == 1:
        return column.count(flags)
    most = np.zeros(len(column), np.int64)
    for row in np.flatnonzero(column.sizes):
        if column.sizes[row] % column.lengths[row] == 0:
            most[row] = (
                flags[column.offsets[row] : column.offsets[row + 1]].reshape(-1, column.lengths[row]).sum(1).max()
            )
    return most
