"""Unread columns, secrets and a corpus that is only held reach no file, even when the run crashes."""

import collections
import functools
import json
from dataclasses import dataclass, field

import pytest
import torch
import transformers as hf

from hf_sentinel import Sentinel, SentinelError, diagnose, watch
from hf_sentinel.diagnosis.reproducer import Case
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.held_data import merely_held
from hf_sentinel.probe.hollow import Undecided
from hf_sentinel.recording.codec import decode
from hf_sentinel.recording.columns import ReadColumns
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.report import secrets
from hf_sentinel.report.quotes import unquoted
from hf_sentinel.trainers import adapter_for
from tests.support import tiny
from tests.support.crashes import crash, unguarded
from tests.support.marks import CORPUS, EMAIL, KEY, files_in, holding
from tests.support.runs import stream_of, with_bad_id

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("only_the_worker")]
PAD = hf.DataCollatorForSeq2Seq(tiny.tokenizer())
LINES = [f"{CORPUS} {number}" for number in range(3)]
BAD = 21


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "known", set())


@dataclass
class Arguments(hf.TrainingArguments):
    wandb_api_key: str = f"{KEY}-of-the-arguments"
    tracking: dict = field(default_factory=lambda: {"server": {"password": f"{KEY}-nested"}})


class Collator:
    def __init__(self):
        self.tokenizer, self.api_key, self.corpus = tiny.tokenizer(), f"{KEY}-of-the-collator", LINES

    def __call__(self, rows):
        for row in rows:
            row.pop("email")
        return PAD([{name: row[name] for name in ("input_ids", "labels")} for row in rows])


def with_emails(rows):
    unread = ("email", "patient_id", "url", "text", "context_note")
    return [row | dict.fromkeys(unread, f"{EMAIL} {number}") for number, row in enumerate(rows)]


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("kind", ["stored", "stream", "workers", "guarded"])
def test_a_crash_names_its_row_and_writes_no_mark(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("sys.orig_argv", ["python", "train.py", "--config", json.dumps({"apiKey": f"{KEY}-typed"})])
    rows = with_emails(with_bad_id(tiny.causal_rows(), BAD))
    arguments = {"remove_unused_columns": False, "max_steps": 12, "dataloader_num_workers": int(kind == "workers")}
    trainer = tiny.InOrder(
        model=tiny.gpt2(),
        args=Arguments(str(tmp_path), **tiny.ARGUMENTS | arguments),
        train_dataset=stream_of(rows) if kind == "stream" else tiny.Dataset.from_list(rows),
        data_collator=Collator(),
        callbacks=[Sentinel(preflight=False) if kind == "guarded" else unguarded()],
    )
    trainer.slack_token, trainer.examples = f"{KEY}-of-the-trainer", [{"text": line} for line in LINES]
    if kind == "guarded":
        with pytest.raises(SentinelError):
            trainer.train()
    else:
        with pytest.raises(IndexError):
            case = Case(tmp_path.joinpath(crash(trainer).reproducer).parent)
            case.step(case.batch())
    diagnosis = diagnose(tmp_path).diagnosis
    assert (diagnosis.verdict, diagnosis.rows) == ("bad-sample", [BAD])
    assert holding(files_in(tmp_path), rows[BAD]["labels"])
    assert holding(files_in(tmp_path), EMAIL, CORPUS, KEY) == []


def test_a_report_quotes_the_text_that_the_tokens_were_made_from(tmp_path):
    rows = with_emails(with_bad_id(tiny.causal_rows(), BAD))
    rows = [row | {"id": "own", "body": f"W{row['input_ids'][0]}!"} for row in rows]
    rows[BAD]["attention_mask"] = [0] * len(rows[BAD]["input_ids"])
    rows[0] |= {"body": "w5 some rare words", "input_ids": [5, 3, 3, 3], "attention_mask": [0] * 4, "labels": [5] * 4}
    with pytest.raises(SentinelError) as stopped:
        tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel()).train()
    examples = [one for finding in stopped.value.report.findings for one in finding.examples]
    assert EMAIL not in stopped.value.report.to_json() and all(one.ids == {"id": "own"} for one in examples)
    assert {rows[0]["body"], rows[BAD]["body"]} <= {one.excerpt for one in examples}


def test_a_trainer_is_packed_with_only_the_data_that_its_step_names(tmp_path):
    class Weighted(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return self.loss(model(**inputs).logits * self.scales[0], inputs["labels"])

        def evaluate(self):
            return self.examples

    trainer = tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(), trainer_class=Weighted)
    trainer.weights, trainer.scales, trainer.examples = torch.ones(3), [2.0], LINES
    trainer.loss = torch.nn.CrossEntropyLoss(trainer.weights)
    capsule = adapter_for(trainer).pack()
    assert not any(CORPUS.encode() in part for part in capsule.parts.values())
    assert capsule.load("trainer.scales", {}) == [2.0] and capsule.load("trainer.loss", {}).weight.tolist() == [1] * 3


def test_a_secret_that_an_exception_quotes_is_not_written(tmp_path):
    class Refused(Collator):
        def __call__(self, rows):
            if any(100 in row["input_ids"] for row in rows):
                raise ConnectionError(f"401 for {self.api_key}")
            return super().__call__(rows)

    rows = with_emails(with_bad_id(tiny.causal_rows(), BAD))
    rows[BAD]["input_ids"][0] = 100
    trainer = tiny.trainer(tmp_path, tiny.gpt2(), rows, unguarded(), collator=Refused(), remove_unused_columns=False)
    diagnosis = crash(trainer, ConnectionError)
    assert (diagnosis.rows, diagnosis.failure) == ([BAD], "ConnectionError: 401 for <redacted>")
    assert holding(files_in(tmp_path), KEY) == []


def extended(rows):
    """Only a row with a certain first token has its further ids read."""
    return PAD(
        [
            {"input_ids": (ids := row["input_ids"] + (row["more"] if row["input_ids"][0] == 3 else [])), "labels": ids}
            for row in rows
        ]
    )


def refusing(rows):
    if any(row["input_ids"][0] == 3 and row["more"] == [500] for row in rows):
        raise ValueError("too large")
    return extended(rows)


@pytest.mark.parametrize("collator", [extended, refusing])
def test_a_column_that_was_wrongly_left_out_gives_no_wrong_verdict(tmp_path, collator):
    rows = [row | {"more": [5]} for row in tiny.causal_rows(96)]
    rows[89] |= {"input_ids": [3, 4]}  # It is sound, and it too fails without the column.
    rows[90] |= {"input_ids": [3, 4], "more": [500]}
    options = {"collator": collator, "remove_unused_columns": False, "trainer_class": tiny.InOrder}
    diagnosis = crash(tiny.trainer(tmp_path, tiny.gpt2(), rows, unguarded(), **options))
    if collator is extended:
        assert (diagnosis.verdict, diagnosis.rows) == ("bad-sample", [90])
    else:
        assert (diagnosis.verdict, diagnosis.rows) == ("inconclusive", []) and 90 in diagnosis.suspects
        assert 'the column "more"' in " ".join(diagnosis.evidence)


def test_rows_that_are_tuples_lose_their_unread_places(tmp_path):
    rows = [(row["input_ids"], EMAIL) for row in with_bad_id(tiny.causal_rows(), BAD)]
    model = tiny.gpt2()
    loader = torch.utils.data.DataLoader(
        rows, 4, collate_fn=lambda some: PAD([{"input_ids": ids, "labels": ids} for ids, _ in some])
    )
    with pytest.raises(IndexError), watch(model, loader, run_dir=tmp_path, preflight=False, guard=False) as batches:
        for batch in batches:
            model(**batch)
    assert diagnose(tmp_path).diagnosis.rows == [BAD] and holding(files_in(tmp_path), EMAIL) == []


def recorded(collator, *batches):
    columns = ReadColumns({"input_ids"})
    columns.open_collator = lambda: collator
    encoder = RowEncoder(1 << 20, columns.read, columns.unread)
    for rows in batches:
        batch = RecordedBatch(1, 1, "train", 0, None, encoder.encode(rows), None)
        assert [list(row.items()) for row in decode(batch.rows)] == [list(row.items()) for row in rows]
        columns.trim(batch)
    return decode(batch.rows)


def swallowing(rows):
    try:
        return ["".join([row["text"]]) for row in rows]
    except TypeError:
        return None


OWN_GENERATOR = torch.Generator()
ROW = {"input_ids": [5], "text": "read", "email": EMAIL}


@pytest.mark.parametrize(
    ("collator", "kept"),
    [
        (hf.default_data_collator, ["input_ids"]),
        (lambda rows: rows, ["input_ids", "text", "email"]),
        (lambda rows: tiny.tokenizer()([row["text"] for row in rows]), ["input_ids", "text"]),
        (
            lambda rows: [torch.rand(len(row.get("text")), generator=OWN_GENERATOR) for row in rows],
            ["input_ids", "text"],
        ),
        (swallowing, ["input_ids", "text"]),
        (hf.trainer_utils.RemoveColumnsCollator(list, ["input_ids", "text"]), ["input_ids", "text"]),
        (None, ["input_ids"]),
    ],
)
def test_a_column_is_recorded_only_if_the_collator_needs_it(collator, kept):
    assert recorded(collator, [ROW]) == recorded(collator, [ROW], [ROW]) == [{name: ROW[name] for name in kept}]


def test_a_column_is_judged_when_it_first_has_a_value():
    def collator(rows):
        return [row["text"] and row["text"].upper() for row in rows]

    assert recorded(collator, [{"text": None}], [ROW]) == [{"input_ids": [5], "text": "read"}]


class Corpus(torch.utils.data.Dataset):
    def __init__(self):
        self.lines, self.label_ids = LINES, {"yes": 1}

    def __getitem__(self, index):
        return self.lines[index]

    def collate(self, rows):
        return self._ids(rows)

    def _ids(self, rows):
        return [self.label_ids[row] for row in rows]


class Holder:
    def __init__(self):
        self.dataset, self.inner = Corpus(), {"train": Corpus().collate}

    def __call__(self, rows):
        return self.inner["train"](rows)


def packed(collator):
    capsule = Capsule()
    capsule.add("collator.train", collator, {}, left_out=merely_held(collator, ()))
    return capsule.parts["collator.train"], capsule.load("collator.train", {})


@pytest.mark.parametrize(
    "make", [lambda: Corpus().collate, Holder, lambda: functools.partial(Holder.__call__, Holder())]
)
def test_a_corpus_that_is_only_held_is_not_packed(make):
    stored, collator = packed(make())
    assert CORPUS.encode() not in stored and collator(["yes"]) == [1]


def test_a_corpus_that_is_read_is_packed_and_one_that_was_missed_decides_nothing():
    corpus = Corpus()
    assert packed(lambda rows: [corpus[row] for row in rows])[1]([1]) == [LINES[1]]
    holder = Collator()
    with pytest.raises(Undecided, match="corpus"):
        packed(lambda name: getattr(holder, name)[0])[1]("corpus")


def test_secrets_are_left_out_of_a_capsule_and_other_settings_stay(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", f"{KEY}-of-the-environment")
    secrets.note_the_environment()
    api_key = f"{KEY}-closed-over"
    others = {
        "text_key": "sentence1",
        "image_token": "<image_1>",
        "eos_token": "END_OF_TEXT",
        "task": "a-task-" + "b" * 30,
    }
    settings = others | {
        "early": f"https://host/?k={KEY}-named-later",
        "client": {"headers": {"Authorization": f"{KEY}-named-later"}, "pwd": "marked", "url": f"s3://me:{KEY}@host"},
        "innocent": f"{KEY}-of-the-environment",
        "api_key_of_the_judge": f"{KEY}-with-a-suffix",
        "login": collections.namedtuple("Login", "api_key")(f"{KEY}-in-a-tuple"),
    }
    settings["itself"] = settings["client"]["parent"] = settings

    def collator(rows, hub_token=f"{KEY}-default"):
        return settings, api_key

    stored, loaded = packed(functools.partial(collator, hub_token=f"{KEY}-keyword"))
    assert b"marked" not in stored and b"0123456789-" not in stored and b"0123456789@" not in stored
    assert others.items() <= loaded([])[0].items() and settings["client"]["pwd"] == "marked"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("the dataset cannot decode the file " + repr("O'Brien scan.jpg"), "the dataset cannot decode the file '…'"),
        ('"text" has the role ' + repr('it\'s "x"') + ' in "train"', '"text" has the role \'…\' in "train"'),
        (
            f"""in "train": OSError: cannot open {"O'Brien scan.jpg"!r} here""",
            "in \"train\": OSError: cannot open '…' here",
        ),
        ('ValueError: bad row {"name": "Ann Lee"}', "ValueError: bad row {'…'}"),
        ("ValueError: cannot read 'O'Brien, Ann' as a name", "ValueError: cannot read '…' as a name"),
        ("KeyError: 'a' and 'cut in the mid…", "KeyError: '…'"),
        ("ValueError: got [71, 43, 88, 37, 64, 59, 82] for size [4, 8]", "ValueError: got […] for size [4, 8]"),
        ("the role 'Name: Ann' is unknown", "the role '…'"),
    ],
)
def test_quoted_data_is_taken_out_however_it_is_quoted(text, left):
    assert unquoted(text).startswith(left) and not any(word in unquoted(text) for word in ("Brien", "Ann", "mid"))


def opens(name):
    with open(name):
        pass


def names(name):
    raise FileNotFoundError(f"there is no scan of {name.replace(chr(39), '')}, in row 6")


@pytest.mark.parametrize(
    ("read", "left"), [(opens, "No such file or directory: '…'"), (names, "no scan of …, in row 6")]
)
def test_with_ids_only_the_data_in_an_exception_reaches_no_file(tmp_path, read, left):
    name = "O'Brien diagnosis.jpg"

    class Unreadable(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return read(name) if index == 6 else tiny.causal_rows()[index]

    trainer = tiny.trainer(tmp_path, tiny.gpt2(), Unreadable(), unguarded(record="ids"), collator=PAD)
    diagnosis = crash(trainer, FileNotFoundError)
    assert diagnosis.rows == [6] and diagnosis.failure.endswith(left)
    assert holding(files_in(tmp_path), "Brien") == []
