"""What the user states is checked or refused, and no column, format or split goes unread in silence."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import transformers as hf

from hf_sentinel import InputError, preflight
from hf_sentinel.data import text, vocabulary
from tests.support import chat, tiny
from tests.support.chat import check_chats

BAD = 7


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved(tiny.bert(hf.BertForMaskedLM), tmp_path_factory.mktemp("bert"))


def write(name, rows):
    """`rows` is the content itself, or dicts."""
    if name.endswith(".parquet"):
        pd.DataFrame(rows).to_parquet(name)
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=1))
    else:
        Path(name).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    return name


def reviews(header, labels, **changes):
    cells = [changes.get(f"row{row}", labels[row % 3]) for row in range(12)]
    return write("a.csv", f"{header}\n" + "".join(f"w5 w{row + 5},{cell}\n" for row, cell in enumerate(cells)))


def errors(report):
    return {finding.rule: finding.rows for finding in report.errors}


@pytest.mark.parametrize(
    ("header", "labels", "changes", "others"),
    [
        ("Text,Label", "012", {}, {}),
        (" TEXT , Labels ", "012", {}, {}),
        ("text,label", ["0.0", "1.0", "2.0"], {"row7": "7.0"}, {"wrong-type": list(range(12))}),
        ("text,label", "012", {"row2": "#DIV/0!"}, {"wrong-type": [2]}),
        ("text,label", "012", {"row0": "#DIV/0!", "row1": ""}, {"wrong-type": [0], "null-value": [1]}),
    ],
)
def test_a_label_beyond_the_stated_number_is_found(bert, header, labels, changes, others):
    report = preflight(reviews(header, labels, **{"row7": 7} | changes), model=bert, num_labels=3)
    assert errors(report) == {"label-out-of-range": [BAD], **others}
    assert report.model.endswith("(sequence-classification)")


@pytest.mark.parametrize("inputs", [{"Text": "w5"}, {"input_ids": [5]}])
def test_a_label_column_in_capitals_is_read_in_any_format(inputs):
    name = write("a.parquet", [inputs | {"Label": label} for label in (0, 7, 1)])
    assert errors(preflight(name, tokenizer=tiny.tokenizer(), num_labels=3)) == {"label-out-of-range": [1]}


def test_names_of_classes_are_counted(bert):
    names = ["good", "bad", "neutral"]
    healthy = preflight(reviews("text,label", names), model=bert, num_labels=3)
    assert not healthy.findings and healthy.model.endswith("(sequence-classification)")
    [finding] = preflight(reviews("text,label", names, row7="godo"), model=bert, num_labels=3).errors
    assert "4 names of classes" in finding.message
    assert [(one.row, one.source, one.excerpt) for one in finding.examples] == [(BAD, "a.csv:9", "godo")]
    assert errors(preflight(reviews("text,label", names, row7=""), model=bert, num_labels=3)) == {"null-value": [BAD]}


@pytest.mark.parametrize(
    ("row", "options", "said"),
    [
        ({"text": "w5", "stars": 7}, {"num_labels": 3}, "no labels among its columns text, stars"),
        ({"input_ids": [5], "stars": 7}, {"num_labels": 3}, "--column labels=NAME"),
        ({"input_ids": [5], "label": 0.5}, {"num_labels": 3, "task": "regression"}, "the labels have 1 to a row"),
        ({"input_ids": [5], "labels": [0.0, 1.0]}, {"num_labels": 3}, "the labels have 2 to a row"),
        ({"input_values": [0.5], "label": 1}, {"vocab_size": 9}, "--vocab-size 9 cannot be checked"),
        ({"input_values": [0.5], "label": 1}, {"max_length": 9}, "--max-length 9 cannot be checked"),
        ({"input_ids": [5]}, {"chat_template": chat.CHATML}, "no turns to render"),
        ({"text": "w5"}, {"chat_template": chat.CHATML}, "no turns to render"),
        ({"input_ids": [5], "uuid": "a"}, {"id_column": "uid"}, "Did you mean 'uuid'"),
    ],
)
def test_an_option_with_nothing_to_act_on_is_refused(row, options, said):
    with pytest.raises(InputError, match=said):
        preflight(write("a.jsonl", [row]), tokenizer=tiny.tokenizer(), **options)


def test_stated_limits_cover_every_column_of_ids():
    rows = [{"chosen_input_ids": ids, "rejected_input_ids": [5]} for ids in ([5], [5] * 9, [100])]
    assert errors(preflight(rows, vocab_size=100, max_length=8)) == {
        "sequence-too-long": [1],
        "token-out-of-vocab": [2],
    }


@pytest.mark.parametrize("row", [{"input_ids": [5] * 20}, {"text": "w5 " * 20}])
def test_a_stated_length_is_not_blamed_on_the_model(bert, row):
    [finding] = preflight([row], model=bert, max_length=16).errors
    assert finding.message.endswith("more tokens than the length that was given") and "or less" not in finding.fix


def test_the_targets_of_an_encoder_decoder_are_checked(tmp_path):
    rows = [{"document": f"w5 w{row + 6}", "summary": None if row == 1 else "w7"} for row in range(3)]
    assert errors(preflight(rows, model=saved(tiny.t5(), tmp_path))) == {"null-value": [1]}


@pytest.mark.parametrize(
    ("content", "said"),
    [("text,label\n", "is empty"), ("text\n", "is empty"), ("text,label\n" + "w5,1,2\n" * 2, "a.csv")],
)
def test_a_file_of_which_no_row_is_read_never_passes(cli, bert, content, said):
    result = cli("preflight", write("a.csv", content), "--model", bert)
    assert result.exit_code == 2 and said in result.stderr


def test_a_stream_alone_never_passes():
    with pytest.raises(InputError, match="no row of the dataset was checked: reading a stream"):
        preflight(iter([{"input_ids": [5]}]))


@pytest.mark.parametrize(
    "mistaken",
    [
        lambda rows: datasets.DatasetDict(pretrain=rows.select([]), train=rows),
        lambda rows: datasets.DatasetDict(test=rows.select([]), other=rows.select([]), train_sft=rows),
        lambda rows: datasets.DatasetDict(validation=rows.select([]), english=rows),
        datasets.Dataset.to_pandas,
        datasets.Dataset.to_dict,
    ],
)
def test_a_table_in_place_of_rows_is_an_error_whose_fix_works(tmp_path, mistaken):
    scope = {"dataset": mistaken(datasets.Dataset.from_list(tiny.class_rows(8)))}

    def trainer():
        return hf.Trainer(
            tiny.bert(),
            hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], save_strategy="no"),
            hf.DataCollatorWithPadding(tiny.tokenizer()),
            scope["dataset"],
        )

    with pytest.raises(KeyError):
        trainer().train()
    [error] = preflight(trainer()).errors
    assert f"the {type(scope['dataset']).__name__} is indexed by name" in error.message
    exec(error.fix, scope)
    assert trainer().train().global_step == 1


def test_sound_rows_after_many_unreadable_ones_are_checked():
    name = write("a.csv", "text,label\n" + "w5,1\n" + "w5\n" * 60 + "w5,7\n" * 70)
    assert preflight(name, tokenizer=tiny.tokenizer(), num_labels=3).bad_rows() == list(range(1, 131))


def test_a_split_that_is_not_read_is_in_the_headline():
    Path("data").mkdir()
    write("data/train.jsonl", [{"input_ids": [5]}])
    write("data/test.jsonl", [{"ids": [500]}])
    assert '"test" was not scanned' in " ".join(preflight("data", vocab_size=100).gaps)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", None])
@pytest.mark.parametrize("late", [{"labels": [5, 500]}, {"label": 7}])
def test_a_column_that_starts_late_is_checked(name, late):
    row = {"input_ids": [5, 6], "meta": {"labels": 1, "bbox": 1}, "note": "a" * 100}
    rows = [*[row] * 1000, row | late]
    options = {"num_labels": 3} if "label" in late else {}
    report = preflight(write(name, rows) if name else rows, vocab_size=100, **options)
    assert errors(report) == {"null-value": list(range(1000)), "label-out-of-range": [1000]}


def test_clean_does_not_drop_the_rows_that_lack_a_stray_column(cli):
    name = write("a.jsonl", [{"input_ids": [5, 6]}] * 20 + [{"input_ids": [5, 6], "labels": [5, 6]}])
    result = cli("clean", name, "-o", "b.jsonl")
    assert result.exit_code == 2 and '20 of 21 rows in "train" have a null in "labels"' in result.stderr


def test_a_late_column_that_the_users_code_makes_is_in_the_headline():
    class Rows:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return {"input_ids": [5]} | ({"labels": [500]} if index == 199 else {})

    assert '"labels" was not checked' in " ".join(preflight(Rows(), vocab_size=100).gaps)


def completions(count):
    return [{"prompt": chat.question(row) + " " * 5000, "completion": chat.answer(row)} for row in range(count)]


def conversations(count):
    return [{"messages": chat.conversation(row)} for row in range(count)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize("odd", [completions(45), [{"question": "a", "answer": "b"}] * 45], ids=["trl", "other"])
def test_a_mix_of_formats_is_named_and_most_rows_decide(name, odd):
    [finding] = preflight(write(name, odd + conversations(60)), tokenizer=chat.tokenizer()).findings
    assert finding.rows == list(range(45)) and finding.message.endswith("another format than most rows")
    assert finding.examples[0].detail.endswith('it has "{}" + "{}", and they have "messages"'.format(*odd[0]))


def test_clean_keeps_the_rows_of_the_usual_format_and_names_the_mix(cli):
    chat.tokenizer().save_pretrained("tokenizer")
    result = cli(
        "clean", write("a.jsonl", completions(30) + conversations(500)), "-o", "b.jsonl", "--tokenizer", "tokenizer"
    )
    assert Path("b.jsonl").read_text() == Path(write("c.jsonl", conversations(500))).read_text()
    assert (
        '30 of 530 rows in "train" have another format' in result.stdout and '"prompt" + "completion"' in result.stdout
    )


@pytest.mark.parametrize(("name", "where"), [("a.jsonl", "a.jsonl:3"), ("a.parquet", "row 2")])
@pytest.mark.parametrize("row", [lambda said: {"messages": [chat.user(said)]}, lambda said: {"sentence": said}])
def test_too_much_text_is_refused_before_it_is_tokenized(name, where, row):
    rows = [row("a"), row("b"), row("語" * (vocabulary.MAX_TEXT_BYTES // 3 + 1))]
    with pytest.raises(InputError, match=f"the text of {where} is longer than 2 MB"):
        preflight(write(name, rows), tokenizer=chat.tokenizer())


def test_too_many_turns_are_refused():
    rows = [*conversations(1), {"messages": chat.conversation(1) * 2049}]
    with pytest.raises(InputError, match=r"a\.jsonl:2 has more than 4,096 turns"):
        preflight(write("a.jsonl", rows), tokenizer=chat.tokenizer())


def test_too_much_text_does_not_disturb_a_trainer():
    rows = [{"messages": [chat.user("a" * vocabulary.MAX_TEXT_BYTES)]}, {"messages": [chat.user("a")]}]
    found = {one.rule: one.rows for one in check_chats(datasets.Dataset.from_list(rows), chat.tokenizer()).findings}
    assert found == {"malformed-row": [0], "no-assistant-turn": [1]}


def test_long_texts_are_tokenized_as_the_others_are(monkeypatch):
    monkeypatch.setattr(vocabulary, "_LONG_TEXT_BYTES", 10)
    tokenizer, rows = chat.tokenizer(), [["a b", "word " * 9], [], ["é"], ["word " * 8, "word " * 7]]
    assert vocabulary.Vocabulary.of(tokenizer).encoded(rows) == [list(map(tokenizer.encode, row)) for row in rows]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{"input_ids": [5]}\n{"input_ids": [5], "note": "%s"}\n'),
        ("a.json", '[{"input_ids": [5]},\n{"input_ids": [5], "note": "%s"}]'),
        ("a.csv", "input_ids,note\n[5],%s\n"),
        ("lines.csv", 'input_ids,note\n[5],"%s"\n'),
    ],
)
def test_a_row_that_is_too_large_is_refused_with_its_line(name, form):
    Path(name).write_text(form % (("a" * (text.MAX_LINE_BYTES // 16) + "\n" * (name == "lines.csv")) * 16))
    with pytest.raises(InputError, match=f"{name}:2 is longer than 16 MB"):
        preflight(name)


def test_a_json_document_is_refused_before_it_fills_the_memory(monkeypatch):
    Path("a.json").write_text(json.dumps([{"input_ids": [5] * 8}] * 5000))
    assert preflight("a.json", vocab_size=100).ok
    monkeypatch.setattr("hf_sentinel.process.available_memory", lambda: 10 * Path("a.json").stat().st_size)
    with pytest.raises(ValueError, match="too large for the free memory"):
        preflight("a.json", vocab_size=100)


def test_tools_that_are_nested_too_deeply_are_a_fault_of_their_line():
    rows = conversations(3)
    rows[1]["tools"] = "[" * 10_000 + "]" * 10_000
    [finding] = preflight(write("a.jsonl", rows), tokenizer=chat.tokenizer()).findings
    assert (finding.rule, finding.examples[0].source) == ("malformed-row", "a.jsonl:2")
    assert "nested more than 32" in finding.examples[0].detail
