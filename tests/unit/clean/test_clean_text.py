"""The copy of a text file is that file without the bytes of its bad rows, and every line is accounted for."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from hf_sentinel import preflight
from hf_sentinel.data.paths import open_path
from tests.support import tiny

LIMITS = ("--vocab-size", 100, "--max-length", 4)
SENTENCES = {
    "utf-8": "café 日本語 😀",
    "utf-8-sig": "café 日本語",
    "utf-16": "café 😀",
    "utf-16-be": "日本語",
    "utf-32": "café 😀",
    "cp1252": "Où est passée ma carte?",
    "cp1251": "Это очень хороший отзыв о новом товаре",
    "gbk": "这是一条评论 我们认为质量很好",
    "cp932": "これは表示のテストです",  # The second byte of 表 is a backslash.
}
# What stands before the rows, a row, what stands between two, and what follows the last.
LAYOUTS = {
    "d.csv": ("Survey\n\ninput_ids, text\n", '"[{}]",  "{}\nmore" \n', "", ",\n\n"),
    "d.tsv": ("text\tinput_ids\n", "{1}\t[{0}]\n", "", ""),
    "d.jsonl": ("\n", ' {{"input_ids":[{}],  "text":"\\u00e9{}"}} \n', "", "\n"),
    "d.json": ('{"data": [\n ', '{{"input_ids": [{}],\n  "text": "{}"}}', " ,\n ", '\n], "v": 1}'),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(name, ids, encoding="utf-8", end="\n"):
    before, row, between, after = LAYOUTS[name]
    text = before + between.join(row.format(one, SENTENCES[encoding]) for one in ids) + after
    return text.replace("\n", end).encode(encoding)


def cleaned(cli, name, content, *options):
    Path(name).write_bytes(content)
    result = cli("clean", name, "-o", f"clean-{name}", *LIMITS, *options)
    assert result.exit_code == 0, result.output
    return Path(f"clean-{name}").read_bytes(), result.stdout


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "end"), [*((encoding, "\r\n") for encoding in SENTENCES), ("utf-16", "\r"), ("cp1251", "\r")]
)
def test_only_the_bytes_of_bad_rows_go(cli, name, encoding, end):
    copy, said = cleaned(cli, name, stored(name, [100, 100, 5, 6, 100, 7, 100], encoding, end))
    assert copy == stored(name, [5, 6, 7], encoding, end)
    assert ("is not UTF-8" in said) == (not encoding.startswith("utf"))


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "gbk", "cp932"])
def test_a_windows_code_page_is_read_as_it_was_written(encoding):
    Path("d.tsv").write_bytes(stored("d.tsv", range(5), encoding))
    assert open_path("d.tsv")["train"].peek([]).record(3)["text"] == SENTENCES[encoding]
    assert "d.tsv is not UTF-8, and was read as" in preflight("d.tsv").gaps[-1]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_stray_byte_is_copied_too(cli, name):
    def with_stray(ids):
        return stored(name, ids).replace("é".encode(), b"\x92", 1)

    assert cleaned(cli, name, with_stray([5, 100, 6]))[0] == with_stray([5, 6])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-16", "cp1251"])
def test_a_repaired_row_keeps_the_encoding(cli, name, encoding):
    copy, _ = cleaned(cli, name, stored(name, [5, "1, 2, 3, 4, 5, 6", 6], encoding), "--repair")
    assert copy.decode(encoding).count(SENTENCES[encoding]) == 3
    [before, after] = [open_path(one)["train"].peek([]) for one in (name, f"clean-{name}")]
    assert after.record(1) == before.record(1) | {"input_ids": [1, 2, 3, 4]} and after.size == 3


def test_rows_are_cut_out_across_blocks_of_a_compressed_file(cli):
    rows = [json.dumps({"input_ids": [5 if at % 3 else 100], "text": "é" * 70_000}).encode() for at in range(20)]
    copy, _ = cleaned(cli, "d.jsonl.gz", gzip.compress(b"\n".join(rows), 1))
    assert gzip.decompress(copy) == b"\n".join(row for at, row in enumerate(rows) if at % 3)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "lists"])
def test_json_that_is_a_table_keeps_its_layout(cli, orient):
    def saved(frame):
        return json.dumps(frame.to_dict("list")) if orient == "lists" else frame.to_json(orient=orient)

    frame = pd.DataFrame({"input_ids": [[5], [100], [6]], "text": ["é", "b", "c"]})
    assert json.loads(cleaned(cli, "d.json", saved(frame).encode())[0]) == json.loads(saved(frame.drop(1)))


LINES = {
    "d.csv": (["input_ids"], '"[{}]"', []),
    "d.tsv": (["text\tinput_ids"], "w5\t[{}]", []),
    "d.jsonl": ([], '{{"input_ids": [{}]}}', []),
    "d.json": (["["], '{{"input_ids": [{}]}},', ['{"input_ids": [9]}', "]"]),
}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("ends", [["\r\n"], ["\r"], ["\n", "\r\n"]], ids=["CRLF", "CR", "mixed"])
@pytest.mark.parametrize("has_a_final_end", [True, False])
def test_a_kept_or_repaired_line_keeps_its_own_end(cli, name, ends, has_a_final_end):
    def written(*cells):
        before, row, after = LINES[name]
        lines = [*before, *(cell and row.format(cell) for cell in cells), *after]
        text = "".join(line + ends[at % len(ends)] for at, line in enumerate(lines) if line)
        return (text if has_a_final_end else text.rstrip()).encode()

    long, cut = "1, 2, 3, 4, 5, 6", "1, 2, 3, 4"
    copy, _ = cleaned(cli, name, written(5, long, 6, 100, 100, 7, long), "--repair")
    assert copy == written(5, cut, 6, None, None, 7, cut)


def test_a_line_of_plain_text_keeps_its_own_end(cli):
    Path("d.txt").write_bytes(b"one\r\ntwo\nthree\r\n\r\nfive\nsix")
    assert cli("clean", "d.txt", "--drop-lines", 2, "-o", "copy.txt").exit_code == 0
    assert Path("copy.txt").read_bytes() == b"one\r\nthree\r\n\r\nfive\nsix"


def test_lines_after_a_stray_carriage_return_keep_their_numbers_in_a_long_text(cli):
    lines = [b"one\r", *(b"%999d\n" % number for number in range(2, 400))]
    Path("d.txt").write_bytes(b"".join(lines))
    assert cli("clean", "d.txt", "--drop-lines", 390, "-o", "copy.txt").exit_code == 0
    assert Path("copy.txt").read_bytes() == b"".join(lines[:389] + lines[390:])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_that_is_a_table_keeps_its_line_ends(cli, indent, end):
    def written(*ids):
        return (
            (json.dumps({"input_ids": [[one] for one in ids], "text": list(map(str, ids))}, indent=indent) + "\n")
            .replace("\n", end)
            .encode()
        )

    assert cleaned(cli, "d.json", written(5, 100, 6))[0] == written(5, 6)


def test_every_line_is_accounted_for(cli):
    _, said = cleaned(cli, "d.csv", stored("d.csv", [5, 100, 6]))
    assert "  11 lines: 4 kept, 2 dropped, 5 of header or blank copied; row 1 had 2 lines\n" in said
    assert json.loads(Path("clean-d.csv.changes").read_text())["lines"] == 2
    counts = json.loads(cli("clean", "d.csv", "-o", "again.csv", *LIMITS, "--format", "json").stdout)["cleaned"]
    assert counts["splits"]["train"]["lines"] == {"total": 11, "kept": 4, "dropped": 2, "other": 5}


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    ("texts", "bad"),
    [
        ({30: '"w5', 170: '"w6'}, [30, 170]),
        ({30: '"w5', 170: 'a 5" disk'}, [30]),
        ({30: '"w5', 170: 'w6"'}, [30]),  # The quotes pair up, and the merged row has the right number of fields.
        ({0: '"w5', 399: 'w6"'}, [0]),
        ({398: '"w5'}, [398]),
        ({30: '"w5', 32: '"w6, w7"'}, [30]),
    ],
)
def test_a_stray_quote_costs_only_its_own_line(cli, delimiter, texts, bad):
    lines = [f"{texts.get(row, f'w{row}')}{delimiter}[{row % 50}]\n" for row in range(400)]
    header = f"text{delimiter}input_ids\n"
    copy, said = cleaned(cli, "d.csv", "".join([header, *lines]).encode())
    assert copy.decode() == "".join([header, *(line for row, line in enumerate(lines) if row not in bad)])
    assert f"(d.csv:{bad[0] + 2}): a quote opens" in said and f"401 lines: {400 - len(bad)} kept" in said
    assert len(pd.read_csv("clean-d.csv", sep=delimiter)) == 400 - len(bad)


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("columns", [["text"], ["text", "label"], ["label", "text"], ["prompt", "completion"]])
def test_cells_of_many_lines_are_no_stray_quotes(delimiter, columns):
    cells = ["w5, w6\nw7", "w5,\nw6,\n" * 9, "w5,w6\n1,2\n" * 150, '\tw5\n\t"w6"\n' * 9, "w5\n\n\nw6", "w5, w6\n" * 9]
    frame = pd.DataFrame({name: 1 if name == "label" else cells for name in columns})
    frame.to_csv("d.csv", sep=delimiter, index=False)
    piece = open_path("d.csv")["train"].peek([])
    assert [piece.record(row) for row in range(piece.size)] == frame.to_dict("records") and not piece.malformed


def test_a_bad_row_of_several_lines_goes_whole():
    Path("d.csv").write_text('text,label\nw5,0\n"w6\nw7\nw8",1,2\nw9,1\n')
    report = preflight("d.csv", tokenizer=tiny.tokenizer())
    assert (report.splits[0].rows, report.bad_rows()) == (3, [1])
