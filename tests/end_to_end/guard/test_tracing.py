"""The guard words a row's errors in the columns that the dataset has."""

import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel
from tests.support import tiny
from tests.support.runs import stopped, with_bad_id

pytestmark = pytest.mark.trainer


def test_the_fix_for_a_bad_id_that_masking_has_moved_to_the_labels_runs_on_the_dataset(tmp_path):
    def trainer(dataset, *callbacks):
        masking = hf.DataCollatorForLanguageModeling(tiny.tokenizer(mask_token="w4"), mlm_probability=1.0)
        return tiny.trainer(tmp_path, tiny.bert(hf.BertForMaskedLM), dataset, *callbacks, collator=masking)

    dataset = Dataset.from_list(with_bad_id([{"input_ids": row["input_ids"]} for row in tiny.causal_rows(8)], 5))
    with pytest.raises(IndexError):
        trainer(dataset).train()
    [finding] = stopped(trainer(dataset, Sentinel(preflight=False))).findings
    assert (finding.rule, finding.column, finding.rows) == ("token-out-of-vocab", "input_ids", [5])
    exec(finding.fix, names := {"dataset": dataset})
    assert len(names["dataset"]) == 7
    trainer(names["dataset"]).train()


@pytest.mark.parametrize("tuples", [False, True])
def test_the_fix_for_a_column_that_only_the_collator_has_drops_the_row_by_number(tmp_path, tuples):
    def collator(rows):
        words, classes = zip(*(row if tuples else row.values() for row in rows))
        return {"input_ids": torch.tensor(words)[:, None], "labels": torch.tensor(classes)}

    def trainer(dataset, *callbacks):
        return tiny.trainer(tmp_path, tiny.bert(), dataset, *callbacks, collator=collator, remove_unused_columns=False)

    pairs = [(10 + row, 7 if row == 5 else row % 2) for row in range(8)]
    dataset = tuple(pairs) if tuples else Dataset.from_list([{"word": word, "class": label} for word, label in pairs])
    [finding] = stopped(trainer(dataset, Sentinel(preflight=False))).findings
    assert (finding.rule, finding.rows) == ("label-out-of-range", [5])
    exec(finding.fix, names := {"dataset": dataset})
    assert len(names["dataset"]) == 7
    trainer(names["dataset"]).train()
