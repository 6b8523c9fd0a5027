"""Your collator raises on a sample of the rows.

If rows are named, each fails alone. Otherwise they fail only together, usually because the collator does not pad the
labels. A leftover column of text also fails.

Fix: remove unused columns, or use the collator that the finding names, such as `DataCollatorForSeq2Seq`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from hf_sentinel.data.columns import LABEL_COLUMNS
from hf_sentinel.report.fixes import Code, DatasetEdit, Fix, Words, quoted
from hf_sentinel.rules.kit import Advice, Contract, Ragged, Rule, listed, tasks, use_collator
from hf_sentinel.rules.remedies import collator_for

Collate = Callable[[Sequence[Any]], Any]
"""Returns the batch, or the exception that collating raised."""
_PADDED_BY_TOKENIZERS = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


class CollatorFails(Rule):
    """`DataCollatorWithPadding` and `DataCollatorForLanguageModeling` pad no labels, and the default pads nothing."""

    severity = "error"

    def explain(self, error: str, rows: Sequence[object], collate: Collate, contract: Contract) -> Advice:
        """Word the collator's error. `rows` are those of the batch, unless some of them are to blame and others not."""
        problem, columns = f"content that the collator refuses ({error})", _columns(rows)
        # The tokenizer may be hidden in a function, where no trial can set a pad token.
        if "not have a padding token" in error:
            return Advice(problem, Code("tokenizer.pad_token = tokenizer.eos_token"))
        if rows and all(isinstance(row, tuple | list) for row in rows):
            fix = Words('make each row a dict, such as {"input_ids": ..., "labels": ...}')
            return Advice(f"{problem}: the rows are tuples, and a stock collator takes dicts", fix)
        if columns and (cure := _cure_by_columns(rows, columns, collate)):
            return cure._replace(problem=f"{problem}: {cure.problem}")
        if not (uneven := [name for name, column in columns.items() if len(set(column.sizes.tolist()) - {0}) > 1]):
            return Advice(problem, Words("mend what the error names, in the rows or in the collator"))
        problem += f": the size of {listed(map(quoted, uneven))} differs from row to row"
        return Advice(problem, _fix(uneven, columns, contract))


def _cure_by_columns(rows: Sequence[object], columns: Mapping[str, Ragged], collate: Collate) -> Advice | None:
    """If a row fails alone, try it without its columns of text, and then with token ids."""

    def passes(row: object) -> bool:
        return not isinstance(collate([row]), Exception)

    if passes(row := next(row for row in rows if isinstance(row, Mapping))):
        return None
    texts = [name for name, column in columns.items() if len(column.texts) and name not in LABEL_COLUMNS]
    bare = {name: value for name, value in row.items() if name not in texts}
    if texts and passes(bare):
        names, has_inputs = ", ".join(map(quoted, texts)), any(name not in LABEL_COLUMNS for name in bare)
        fix = DatasetEdit(f"dataset.remove_columns([{names}])", columns=texts)
        return Advice(f"no tensor can be made of {names}", fix) if has_inputs else None
    if "input_ids" not in columns and passes(bare | {"input_ids": [0, 0]}):
        advice = 'tokenize the text first, as in dataset.map(lambda row: tokenizer(row["text"], truncation=True))'
        return Advice('the rows have no "input_ids", and Trainer does not tokenize', Words(advice))
    return None


def _columns(rows: Sequence[object]) -> dict[str, Ragged]:
    records = [row for row in rows if isinstance(row, Mapping)]
    names = {str(name): None for record in records for name in record}
    return {name: Ragged.from_rows([record.get(name) for record in records]) for name in names}


def _fix(uneven: Sequence[str], stored: Collection[str], contract: Contract) -> Fix:
    task, uneven_labels = contract.task, any(name in LABEL_COLUMNS for name in uneven)
    others = [name for name in uneven if name not in (*_PADDED_BY_TOKENIZERS, *LABEL_COLUMNS)]
    if "pixel_values" in others:
        return Words('bring each image to one form: image.convert("RGB"), then the image processor with resizing')
    if others or task in ("ctc", "speech-seq2seq") or "input_ids" not in stored:
        columns = listed(map(quoted, others or uneven))
        return Words(
            f"no stock collator pads {columns}: pad that in your own (labels with -100), or remove what is unused"
        )
    if task is None and uneven_labels:
        return use_collator("DataCollatorForSeq2Seq")
    if uneven_labels and task not in (*tasks.PREDICT_TOKENS, "token-classification", "multiple-choice"):
        return Words("give each row one label; for several, store a float for every class, 1.0 where it applies")
    return collator_for(task, any(name in stored for name in LABEL_COLUMNS))
