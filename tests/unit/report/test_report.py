import copy
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import yaml

from hf_sentinel import preflight
from hf_sentinel.report import Check, Diagnosis, Example, Finding, Report, SkippedRule, SplitSummary
from hf_sentinel.report.html import RESTART_RUNTIME
from hf_sentinel.report.text import render

HOSTILE = "<img src=x>[red]\x1b[2J\u202e"


def sample():
    example = Example(
        row=17, excerpt="日本語 so long", mark=(7, 11), source="d.csv:19", ids={"id": "a7"}, detail="9 tokens, limit 4"
    )
    finding = Finding(
        rule="sequence-too-long", severity="error", split="train", column="labels", count=2, rows=[17, 42],
        examples=[example], message="2 of 50 rows are too long", fix="cut()", limit="4 tokens",
    )  # fmt: skip
    split = SplitSummary(
        name="train", rows=50, checked=50, column="labels", bin_width=2, histogram=[16, 32, 0, 0, 2], longest=9,
        limit=4, padding=0.25, supervised=0.5,
    )  # fmt: skip
    diagnosis = Diagnosis(
        verdict="bad-sample", split="train", rows=[17], step=3, cause="it is too long", next="drop it",
        evidence=["it fails alone", "a control passes"],
    )  # fmt: skip
    skipped = [SkippedRule(rule="empty-row", reason="it is ignored")]
    return Report(findings=[finding], splits=[split], diagnosis=diagnosis, skipped_rules=skipped)


def hostile():
    report = sample()
    report.machine, report.notes = [Check(name=HOSTILE, status="problem", detail=HOSTILE, fix=HOSTILE)], [HOSTILE]
    [finding], [split] = report.findings, report.splits
    finding.examples[0].ids[HOSTILE], report.diagnosis.evidence[0] = HOSTILE, HOSTILE
    for part, names in [
        (finding, "split column message fix limit"),
        (finding.examples[0], "excerpt source detail"),
        (split, "name column"),
        (report.diagnosis, "split column cause failure stack reproducer next"),
    ]:
        vars(part).update(dict.fromkeys(names.split(), HOSTILE))
    return report


@pytest.mark.parametrize("count", [3, 1500])
def test_a_finding_is_plain_data_and_every_copy_keeps_all_its_rows(count):
    report = preflight([{"input_ids": [5, 6]}] + [{"input_ids": [5, 100]}] * count, vocab_size=100)
    bad = list(range(1, count + 1))
    plain = yaml.safe_load(yaml.safe_dump(asdict(report)))["findings"][0]
    assert plain["rows"] == plain["source_rows"] == bad[:1000]
    for same in (copy.deepcopy(report), pickle.loads(pickle.dumps(report)), report.without_content()):
        assert same.bad_rows() == same.bad_rows(source=True) == bad


def test_the_text():
    assert str(sample()).splitlines() == [
        "error[sequence-too-long]: 2 of 50 rows are too long",
        '  --> train[17] (id: a7, d.csv:19), column "labels": 9 tokens, limit 4',
        "   |  日本語 so long",
        "   |            ^^^^",
        "   = rows:  17, 42",
        "   = limit: 4 tokens",
        "   = fix:   cut()",
        "",
        "verdict[bad-sample]: train[17] (step 3)",
        "   = cause:    it is too long",
        "   = evidence: it fails alone",
        "   =           a control passes",
        "   = next:     drop it",
        "",
        'train: 50 rows, longest "labels" 9, limit 4, 25% padding, 50% supervised',
        "  lengths 1 ▄█│  ▁ 10",
        "note: not checked, as it is ignored: empty-row",
    ]


def test_a_narrow_terminal():
    report = sample()
    report.findings[0].examples[:] = [Example(row=1, excerpt="a" * 90 + "X" + "b" * 90, mark=(90, 91))]
    lines = render(report, width=40).splitlines()
    excerpt, caret = (line for line in lines if line.startswith("   |"))
    assert max(map(len, lines)) <= 40 and excerpt.index("X") == caret.index("^")


def test_the_json_keeps_its_keys_and_reads_back():
    data = sample().to_dict()
    [finding] = data["findings"]
    assert (data["schema"], data["ok"]) == (1, False)
    assert data["skipped_rules"] == [{"rule": "empty-row", "reason": "it is ignored"}]
    assert finding.keys() >= {"rule", "severity", "split", "column", "count", "rows", "examples", "message", "fix"}
    assert finding["examples"][0].keys() >= {"row", "excerpt", "source"}
    assert data["diagnosis"].keys() >= {
        "verdict",
        "split",
        "rows",
        "suspects",
        "step",
        "rank",
        "cause",
        "evidence",
        "next",
    }
    assert Report.from_json(sample().to_json()) == sample()
    assert Report().to_dict()["diagnosis"] is None


def test_half_a_surrogate_pair_survives():
    report = Report(dataset="caf\udce9.jsonl")  # How Python holds a file name that is not UTF-8.
    assert report.to_dict()["dataset"].startswith("caf")
    assert Report.from_json(report.to_json()).ok


def test_rows_are_listed_up_to_a_thousand_and_counted_exactly():
    report = preflight([{"input_ids": [100]}] * 1001, vocab_size=100)
    assert (report.findings[0].count, len(report.findings[0].rows), len(report.bad_rows())) == (1001, 1000, 1001)


@pytest.mark.parametrize("form", [str, Report.to_json, Report.to_html, Report._repr_html_])
def test_nothing_is_obeyed(form):
    text = form(hostile())
    assert "[red]" in text and "\x1b" not in text and "\u202e" not in text
    assert "<img" not in text or "html" not in form.__name__


@pytest.mark.parametrize("form", ["text", "json", "html"])
def test_no_excerpts(cli, tmp_path, form):
    path = tmp_path / "d.jsonl"
    path.write_text(json.dumps({"id": "secret", "text": "secret", "input_ids": [100]}) + "\nsecret\n")
    words = ("preflight", path, "--vocab-size", 100, "--format", form)
    assert "secret" in cli(*words).stdout
    hidden = cli(*words, "--no-excerpts")
    assert hidden.exit_code == 1 and "secret" not in hidden.stdout


def test_no_excerpts_covers_what_an_exception_quotes():
    report = sample()
    report.diagnosis = replace(report.diagnosis, failure="ValueError: the model's input can't be 'secret'")
    report.hide_excerpts()
    assert report.diagnosis.failure == "ValueError: the model's input can't be '…'"


def test_only_a_notebook_is_told_to_restart():
    report = sample()
    assert RESTART_RUNTIME not in report._repr_html_()
    report.diagnosis = replace(report.diagnosis, device_lost=True)
    assert RESTART_RUNTIME in report._repr_html_() and RESTART_RUNTIME not in report.to_html()


def test_a_browser_draws_it_in_light_and_dark(tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs Chromium")
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "report.html").write_text(hostile().to_html(), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--window-size=900,1200", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    for scheme, background, bar in [(1, 255, (0x4C, 0x7F, 0xD0)), (0, 18, (0x6E, 0xA3, 0xF5))]:
        own = [f"--user-data-dir={tmp_path / str(scheme)}", f"--screenshot={tmp_path / f'{scheme}.png'}"]
        own += [f"--blink-settings=preferredColorScheme={scheme}", (tmp_path / "report.html").as_uri()]
        dom = subprocess.run([browser, *flags, *own], capture_output=True, check=True, timeout=120).stdout.decode()
        assert "&lt;img src=x&gt;" in dom and "<img" not in dom and ">limit 4</text>" in dom
        picture = image.open(tmp_path / f"{scheme}.png").convert("RGB")
        assert abs(picture.getpixel((2, 2))[0] - background) < 30
        assert {colour: count for count, colour in picture.getcolors(1 << 24)}.get(bar, 0) > 5000


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["rules", "empty-rw"], "empty-row"),
        (["preflight", "d.jsonl", "--ignore", "empty-rw"], "empty-row"),
        (["preflight", "d.jsonl", "--vocab-siz", "3"], "--vocab-size"),
    ],
)
def test_a_typo_gets_a_suggestion(cli, words, meant):
    result = cli(*words)
    assert result.exit_code == 2 and re.search(f"Did you mean '?{meant}", result.stderr)


@pytest.mark.parametrize("width", [40, 80])
def test_rules_are_listed_and_explained(cli, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    listing = cli("rules").stdout
    heads = [line for line in listing.splitlines() if not line.startswith(" ")]
    assert {line.split()[1] for line in heads} == {"error", "warning"}
    assert len({line.index(" " + line.split()[1]) for line in heads}) == 1
    assert max(map(len, listing.splitlines())) <= width
    assert all(rule["rule"] in listing for rule in json.loads(cli("rules", "--format", "json").stdout))
    assert cli("rules", "empty-row").stdout.startswith("empty-row (at most: error)\n\nA row has no tokens")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hf_sentinel", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {line.split()[-1] for line in imports.splitlines()} & {"torch", "transformers", "datasets", "evaluate"}
