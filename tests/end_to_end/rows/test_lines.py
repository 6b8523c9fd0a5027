"""A culprit gets its `file:line` by content, whatever has made the trainer's dataset from the files."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from datasets import Dataset, load_dataset

from hf_sentinel import Sentinel, SentinelError, diagnose
from hf_sentinel.rows import lines, noting
from tests.support import tiny
from tests.support.data_files import noted  # noqa: F401
from tests.support.launched import launched
from tests.support.planted import BEYOND, CRASH, NAN, conversations, poison, tokenizer, write_rows

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("noted")]
UNGUARDED = {"preflight": False, "guard": False}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(row):
    return tokenizer().encode(tokenizer().apply_chat_template(row["messages"], tokenize=False))


def as_rows(documents):
    return [{"input_ids": ids, "labels": ids} for ids in documents]


def packed(documents, marks):
    """Join every three documents, and mark their boundaries in the column `marks`."""
    packs = []
    for start in range(0, len(documents), 3):
        three = documents[start : start + 3]
        places = [(number, at) for number, ids in enumerate(three, 1) for at in range(len(ids))]
        marked = {"attention_mask": [number for number, _ in places], "position_ids": [at for _, at in places]}
        packs += [row | ({marks: marked[marks]} if marks else {}) for row in as_rows([sum(three, [])])]  # noqa: RUF017
    return packs


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


LAYOUTS = {
    "rows": lambda documents: Dataset.from_list(as_rows(documents)),
    "packs": lambda documents: Dataset.from_list(packed(documents, "position_ids")),
    "numbered packs": lambda documents: Dataset.from_list(packed(documents, "attention_mask")),
    "unmarked packs": lambda documents: Dataset.from_list(packed(documents, None)),
    "stream": lambda documents: Stream(as_rows(documents)),
}


def collate(rows):
    return hf.DataCollatorForSeq2Seq(tokenizer())([{key: row[key] for key in ("input_ids", "labels")} for row in rows])


def trainer_on(dataset, kind=hf.Trainer, **options):
    model = poison(tiny.llama(vocab_size=len(tokenizer()) - 1, max_position_embeddings=1024, use_cache=False))
    arguments = hf.TrainingArguments(
        "out", use_cpu=True, report_to=[], save_strategy="no", per_device_train_batch_size=4, disable_tqdm=True,
        max_steps=-1 if hasattr(dataset, "__len__") else 10, num_train_epochs=1,
    )  # fmt: skip
    callbacks = [Sentinel(**options)]
    return kind(model, arguments, collate, dataset, processing_class=tokenizer(), callbacks=callbacks)


def framework(layout="rows", files=("a.jsonl", "b.jsonl"), **options):
    """Train as a framework would, on both files without their first row, in reverse."""

    def train():
        paths = [path for file in map(Path, files) for path in (file.iterdir() if file.is_dir() else [file])]
        rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        trainer = trainer_on(LAYOUTS[layout]([encoded(row) for row in rows[:0:-1]]), **options)
        trainer.train()
        return trainer

    return launched("swift", f"sft --model m --dataset {' '.join(files)}", train)


def plant(word, *numbers):
    """Rows 0 to 19 go into one file, and the rest into another."""
    rows = conversations(40, dict.fromkeys(numbers, word))
    write_rows("a.jsonl", rows[:20])
    write_rows("b.jsonl", rows[20:])
    return rows


def places(sources):
    return [str(Path(source).relative_to(Path.cwd())) for source in sources]


def assert_only_lines(report, *expected):
    (error,) = report.errors
    assert places(error.sources) == list(expected) and error.source_rows == (None if error.rows else [])
    assert all(example.source.split(", ")[0] in error.sources for example in error.examples)
    assert not report.diagnosis or places(report.diagnosis.sources) == list(expected)
    for page in (str(report), report.to_html()):
        assert expected[0] in page and not re.search(r"train\[|rows? \d", page), page


def skipped():
    return [json.loads(line) for line in Path("out/_sentinel/skipped.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("options", [{}, {"preflight": False}], ids=["preflight", "guard"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(one_in=7)
def test_a_stop_under_a_framework_names_the_line_and_no_number(layout, options):
    plant(BEYOND, 25)
    with pytest.raises(SentinelError) as caught:
        framework(layout, **options)
    assert_only_lines(caught.value.report, "b.jsonl:6")


def test_every_guilty_document_of_a_pack_is_named_and_so_is_a_duplicate():
    rows = plant(BEYOND, 7, 9, 30)
    write_rows("b.jsonl", [*rows[20:39], rows[7]])
    with pytest.raises(SentinelError) as caught:
        framework("packs")
    assert_only_lines(caught.value.report, "a.jsonl:8", "a.jsonl:10", "b.jsonl:11", "b.jsonl:20")


@pytest.mark.parametrize("word", [NAN, CRASH])
@pytest.mark.parametrize("layout", ["packs", "rows", "unmarked packs", "stream"])
@pytest.mark.sampled(one_in=8)
def test_a_replay_in_place_names_the_line_and_its_fix_lets_the_run_finish(cli, layout, word):
    plant(word, 12)
    with pytest.raises((SentinelError, ArithmeticError)):
        framework(layout)
    assert_only_lines(report := diagnose("out"), "a.jsonl:13")
    command = shlex.split(report.errors[0].fix.splitlines()[0])
    assert command[:2] == ["hf-sentinel", "clean"] and cli(*command[1:]).exit_code == 0
    framework(layout, files=("a-clean.jsonl", "b.jsonl"))


def test_the_copy_of_a_file_in_a_named_folder_is_written_beside_that_folder(cli):
    Path("chats").mkdir()
    write_rows("chats/a.jsonl", conversations(20, {12: BEYOND}))
    with pytest.raises(SentinelError) as caught:
        framework(files=["chats"])
    *_, command, then = caught.value.report.errors[0].fix.splitlines()
    assert cli(*shlex.split(command)[1:]).exit_code == 0 and os.listdir("chats") == ["a.jsonl"]
    assert then.endswith("chats/a.jsonl with that copy")
    os.replace("a-clean.jsonl", "chats/a.jsonl")
    framework(files=["chats"])


class Untold(hf.Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset.to_list()
        return [hf.default_data_collator([row]) for row in rows]


@pytest.mark.parametrize("word", [NAN, CRASH, BEYOND])
@pytest.mark.sampled(one_in=3)
def test_a_loader_that_tells_no_rows_gets_the_line_of_the_guilty_document(word):
    plant(word, 12)
    with pytest.raises((SentinelError, ArithmeticError)):
        framework("packs", kind=Untold)
    assert_only_lines(report := diagnose("out"), "a.jsonl:13")
    assert word == BEYOND or "--drop-lines 13 " in report.errors[0].fix


@pytest.mark.slow
def test_no_document_is_blamed_where_all_fail():
    plant(NAN, *range(40))
    with pytest.raises(SentinelError) as caught:
        framework("packs", kind=Untold)
    assert not caught.value.report.errors and not caught.value.report.diagnosis.sources


@pytest.mark.parametrize("mode", ["stop", "skip"])
@pytest.mark.sampled(one_in=2)
def test_a_nan_whose_update_the_trainer_drops_is_named_and_the_run_is_left_alone(monkeypatch, mode):
    def clip(accelerator, parameters, *more, original=Accelerator.clip_grad_norm_):
        parameters = list(parameters)
        norm = original(accelerator, parameters, *more)
        for parameter in parameters if norm.isnan() else ():
            parameter.grad = None
        return norm

    monkeypatch.setattr(Accelerator, "clip_grad_norm_", clip)
    plant(NAN, 12)
    watched = framework(on_bad_row=mode).model.state_dict()
    if mode == "skip":
        assert [places(entry["sources"]) for entry in skipped()] == [["a.jsonl:13"]]
        return
    assert [(one.severity, places(one.sources)) for one in diagnose("out").findings] == [("warning", ["a.jsonl:13"])]
    monkeypatch.setenv("HF_SENTINEL_DISABLE", "1")
    assert all(torch.equal(weight, watched[name]) for name, weight in framework().model.state_dict().items())


@pytest.mark.slow
def test_a_post_mortem_names_the_line_from_the_record_alone(cli):
    plant(BEYOND, 12)
    with pytest.raises(IndexError):
        framework("packs", diagnose=False, **UNGUARDED)
    assert_only_lines(diagnose("out"), "a.jsonl:13")
    for words in (["show", "out"], ["show", "out", "--step", str(diagnose("out").diagnosis.step)]):
        shown = cli(*words).output
        assert "a.jsonl:13" in shown and "train[" not in shown, shown


@pytest.mark.parametrize(
    ("layout", "word", "expected"),
    [("packs", BEYOND, [13, 12, 11]), ("rows", NAN, [13]), ("stream", BEYOND, [13])],
)
@pytest.mark.sampled(one_in=3)
def test_the_log_of_skips_has_every_line_that_was_left_out(layout, word, expected, caplog):
    plant(word, 12)
    framework(layout, on_bad_row="skip")
    (entry,) = skipped()
    assert places(entry["sources"]) == [f"a.jsonl:{line}" for line in expected]
    assert entry["source_rows"] is None and "a.jsonl:13" in caplog.text and "train[" not in caplog.text


def test_a_row_that_is_in_no_file_gets_its_text_and_no_number():
    rows = plant(BEYOND, 12)
    dataset = LAYOUTS["rows"](list(map(encoded, rows)))
    plant(BEYOND)
    with pytest.raises(SentinelError) as caught:
        launched("swift", "sft --dataset a.jsonl b.jsonl", lambda: trainer_on(dataset).train())
    (error,) = caught.value.report.errors
    assert (error.sources, error.source_rows, error.examples[0].source) == ([], None, None)
    assert BEYOND in error.examples[0].excerpt and "train[?]" in str(caught.value.report)


@pytest.mark.slow
def test_a_frameworks_number_is_kept_where_it_is_the_files_too():
    dataset = LAYOUTS["rows"](list(map(encoded, plant(BEYOND, 12))))
    with pytest.raises(SentinelError) as caught:
        launched("swift", "sft --dataset a.jsonl b.jsonl", lambda: trainer_on(dataset).train())
    assert caught.value.report.bad_rows(source=True) == [12]
    assert f"train[12] ({Path.cwd()}/a.jsonl:13)" in str(caught.value.report)


@pytest.mark.slow
def test_no_line_is_dropped_from_a_file_that_has_changed_since_its_rows_were_cached():
    rows = conversations(20, {})
    rows[12]["messages"][1]["content"] += BEYOND
    write_rows("a.jsonl", rows)
    LAYOUTS["rows"](list(map(encoded, rows))).save_to_disk("cached")

    def fix():
        with pytest.raises(SentinelError) as caught:
            launched("swift", "sft --dataset a.jsonl", lambda: trainer_on(Dataset.load_from_disk("cached")).train())
        return caught.value.report.errors[0].fix

    assert "--drop-lines 13 " in fix()
    write_rows("a.jsonl", conversations(20, {}))
    os.utime("a.jsonl", (0, os.path.getmtime("cached") + 1))
    assert "--drop-lines" not in (stale := fix()) and "a.jsonl changed after these rows were cached in" in stale


@pytest.mark.slow
def test_one_command_drops_the_rows_of_both_splits_of_a_file():
    documents = list(map(encoded, plant(BEYOND, 3, 17)[:20]))
    trainer = trainer_on(LAYOUTS["rows"](documents[:15]))
    trainer.eval_dataset, trainer.args.eval_strategy = LAYOUTS["rows"](documents[15:]), "epoch"
    with pytest.raises(SentinelError) as caught:
        launched("swift", "sft --dataset a.jsonl", trainer.train)
    assert ["--drop-lines 4,18 " in error.fix for error in caught.value.report.errors] == [True, True]


class ReadsAFile(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.rows = path, json.loads(Path(path).read_text())[5:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return as_rows([encoded(self.rows[index])])[0]


def test_a_scripts_own_dataset_gets_its_number_and_its_line():
    Path("rows.json").write_text("[\n" + ",\n".join(map(json.dumps, conversations(20, {12: BEYOND}))) + "\n]")
    with pytest.raises(SentinelError) as caught:
        trainer_on(ReadsAFile("rows.json")).train()
    assert f"train[7] ({Path.cwd()}/rows.json:14)" in str(caught.value.report)


@pytest.mark.slow
def test_parquet_that_a_script_has_tokenized_gets_its_row_on_a_warm_cache_too():
    Dataset.from_list(conversations(20, {12: BEYOND})).to_parquet("rows.parquet")
    for _ in range(2):
        loaded = load_dataset("parquet", data_files="rows.parquet", cache_dir="cache")["train"].shuffle(0)
        dataset = loaded.map(lambda row: as_rows([encoded(row)])[0], remove_columns="messages")
        with pytest.raises(SentinelError) as caught:
            trainer_on(dataset).train()
        assert places(caught.value.report.errors[0].sources) == ["rows.parquet row 12"]


@pytest.mark.slow
def test_a_hub_dataset_gets_its_row_from_the_cache(monkeypatch):
    write_rows("rows.jsonl", conversations(20, {12: BEYOND}))
    rows = load_dataset("json", data_files="rows.jsonl", cache_dir="cache")["train"].to_list()
    Path("cache/json").rename("cache/org___chats"), Path("rows.jsonl").unlink(), noting.loaded.clear()
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    dataset = LAYOUTS["packs"](list(map(encoded, rows)))
    with pytest.raises(SentinelError) as caught:
        launched("swift", "sft --dataset org/chats", lambda: trainer_on(dataset).train())
    (error,) = caught.value.report.errors
    assert (error.sources, error.source_rows) == (["org/chats (train) row 12"], None)


def test_a_run_with_nothing_to_report_never_searches(monkeypatch):
    searches, locate = [], lines.locate
    monkeypatch.setattr(lines, "locate", lambda *given: searches.append(given) or locate(*given))
    plant(BEYOND)
    framework()
    assert not searches and not diagnose("out").findings
    plant(BEYOND, 3)
    with pytest.raises(SentinelError):
        framework()
    assert len(searches) == 1
