"""Observations become findings in the user's rows, with fixes that run on the user's dataset."""

from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import datasets
import msgspec
import numpy as np
import pytest
import torch

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.reporter import report_of
from hf_sentinel.recording.sources import encoded, row_maps_of
from hf_sentinel.report.fixes import RESIZE, DropRows, KeepRows, MapColumn, Steps, Words
from hf_sentinel.rows.origin import Origin
from hf_sentinel.rows.row_map import RowMap

REVERSED = RowMap(origin=Origin.of(np.arange(3000)[::-1], 3000), columns={"labels": "text"})
ON_LABELS = KeepRows('numpy.max(row["labels"]) < 2', columns=["labels"], preamble="import numpy; ")


def reported(row_map, **fields):
    seen = Observation(rule="label-out-of-range", split="train", message="", certain=True, column="labels", **fields)
    return report_of([seen], {"train": row_map}, lambda *_: {}, None, None)


@pytest.mark.parametrize("fix", [ON_LABELS, Steps([Words("if 2 is a class, enlarge the head; otherwise"), ON_LABELS])])
@pytest.mark.parametrize("count", [1, 1500])
def test_a_fix_on_a_column_of_the_trainers_drops_the_users_rows(fix, count):
    report = reported(REVERSED, rows=range(count), fix=fix)
    names = {"report": report, "dataset": datasets.Dataset.from_dict({"text": list(range(3000))})}
    exec(report.findings[0].fix, names)
    assert list(names["dataset"]["text"]) == list(range(3000 - count))
    with pytest.raises(FrozenInstanceError):
        report.findings[0].severity = "warning"


def test_a_record_that_stored_its_trainers_fix_by_sentence_still_gives_it(tmp_path):
    fixes = {"model.resize_token_embeddings(len(tokenizer))": "model[0].resize()"}
    stored = {"origin": None, "lost": None, "columns": {}, "fixes": fixes, "files": [], "given": None}
    (path := tmp_path / "sources.bin").write_bytes(msgspec.msgpack.encode({"train": stored}))
    row_map = row_maps_of(SimpleNamespace(shared=lambda _: path))["train"]
    assert reported(row_map, rows=[1], fix=RESIZE).findings[0].fix == "model[0].resize()"


class Encodings(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"labels": torch.tensor([0, 1, 2, 1][index % 4])}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield {"labels": 2}


@pytest.mark.parametrize("fix", [Steps([Words("or else"), KeepRows('row["labels"] < 2')]), DropRows([2], "train")])
@pytest.mark.parametrize("dataset", [Encodings(), [{"labels": label} for label in (0, 1, 2, 1)]])
def test_rows_are_dropped_from_a_dataset_that_has_no_filter_also_by_its_record(tmp_path, fix, dataset):
    (path := tmp_path / "sources.bin").write_bytes(encoded({"train": (live := RowMap(given=dataset, files=()))}))
    for row_map in (live, row_maps_of(SimpleNamespace(shared=lambda _: path))["train"]):
        exec(reported(row_map, rows=[2], fix=fix).findings[0].fix, names := {"dataset": dataset})
        assert [int(row["labels"]) for row in names["dataset"]] == [0, 1, 1]


@pytest.mark.parametrize(("dataset", "fix"), [(Encodings(), MapColumn("labels", "0")), (Stream(), ON_LABELS)])
def test_an_edit_that_the_dataset_has_no_method_for_is_a_comment(dataset, fix):
    printed = reported(RowMap(given=dataset, files=()), rows=[0], fix=fix).findings[0].fix
    exec(printed, names := {"dataset": dataset})
    assert names["dataset"] is dataset and str(fix) in printed
