"""The rows hold text and no token ids, and Trainer does not tokenize.

Usually the function given to `map` returns nothing, or the result of `map` was not passed to the trainer.

Fix: `dataset = dataset.map(lambda row: tokenizer(row["text"], truncation=True))`.
"""

from collections.abc import Iterator, Mapping

from hf_sentinel.data.columns import LABEL_COLUMNS
from hf_sentinel.replay.experiments import first_cure
from hf_sentinel.rules.kit import (
    Advice,
    Change,
    Contract,
    DatasetEdit,
    Experiment,
    Fix,
    Rule,
    Steps,
    Words,
    listed,
    quoted,
    tasks,
)
from hf_sentinel.rules.pipeline import CollatedRows, Pipeline
from hf_sentinel.rules.remedies import Tokenize, collator_for

_WHY = 'the rows have no "input_ids", and `map` adds only what its function returns, to a new dataset'


class TextNotTokenized(Rule):
    severity = "error"

    def cause(self, pipeline: Pipeline, contract: Contract) -> Advice | None:
        """Return advice if the collator makes a batch of ids once the text is tokenized."""

        def have_ids(batches: CollatedRows) -> bool:
            return all(batch.has("input_ids") for batch in batches)

        return first_cure(self._experiments(pipeline, contract), pipeline.runner(have_ids))

    def _experiments(self, pipeline: Pipeline, contract: Contract) -> Iterator[Experiment[Advice]]:
        kept = pipeline.rows[0]
        row = {**next(iter(pipeline.removed), {}), **kept} if isinstance(kept, Mapping) else {}
        texts = [name for name, value in row.items() if isinstance(value, str) and name not in LABEL_COLUMNS]
        if not (texts := [name for name in texts if " " in row[name].strip()] or texts):
            return
        names, has_labels = listed(map(quoted, texts)), any(name in row for name in LABEL_COLUMNS)
        problem = f'{names} of "{pipeline.split}" {"were" if texts[1:] else "was"} never tokenized: {_WHY}'
        if pipeline.editable and pipeline.tokenizer is not None and _is_one_input(texts, has_labels, contract):
            steps: list[Fix] = [Tokenize(columns=texts, note="tokenize the text")]
            if unused := [name for name in texts if name in kept]:
                steps.append(DatasetEdit(f"dataset.remove_columns({quoted(unused)})", columns=unused))
            # An own collator may be what tokenizes, so a cure by replacing it would prove nothing of the rows.
            replaced = [] if pipeline.has_own_collator else [Steps([*steps, collator_for(contract.task, has_labels)])]
            for fix in (Steps(steps), *replaced):
                change = _without(texts, pipeline.change_for(fix))
                if all(batch.has("labels") for batch in pipeline.collate(change)):
                    yield Experiment(change, Advice(problem, fix))
        stand_in = Change(rows=lambda given: [{**one, "input_ids": [0, 0]} for one in given])
        words = Words(f'tokenize the text in {names}, and return "input_ids" from the function that does it')
        yield Experiment(_without(texts, stand_in), Advice(problem, words))


def _is_one_input(texts: list[str], has_labels: bool, contract: Contract) -> bool:
    """Tell whether one call of the tokenizer on these columns makes all that the task needs."""
    if contract.task in (*tasks.ONE_CLASS_PER_ROW, "regression", "multi-label-classification"):
        return has_labels and len(texts) <= 2
    return contract.task in ("causal-lm", "masked-lm") and len(texts) == 1 and not has_labels


def _without(columns: list[str], change: Change) -> Change:
    def rows(given: list[object]) -> list[object]:
        return [{name: value for name, value in row.items() if name not in columns} for row in change.rows(given)]

    return change._replace(rows=rows)
