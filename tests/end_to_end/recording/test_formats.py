"""What a release stored opens whole in every later release. Never change a fixture; add a new one."""

import json
import logging
import os
import runpy
import shutil
import sys
from importlib.metadata import version
from logging.handlers import BufferingHandler

import pytest

from hf_sentinel import Report, diagnose
from hf_sentinel.diagnosis.without_replay import recorded_rows
from hf_sentinel.recording.codec import decode
from hf_sentinel.recording.folder import attempt_at, records_of
from tests.support import tiny
from tests.support.processes import ROOT, in_child

FORMAT_1, FORMAT_2 = ROOT / "tests/fixtures/format-1", ROOT / "tests/fixtures/format-2"


def within(stored, read):
    """Whether `read` holds all of `stored`. Later releases may add keys."""
    if isinstance(stored, dict):
        return all(key in read and within(value, read[key]) for key, value in stored.items())
    return len(stored) == len(read) and all(map(within, stored, read)) if isinstance(stored, list) else stored == read


def test_a_report_of_schema_1_opens_whole():
    text = (FORMAT_1 / "report.json").read_text()
    report = Report.from_json(text)
    assert within(json.loads(text), report.to_dict()) and "train[5]" in str(report)


def test_an_older_report_is_given_with_the_keys_of_today():
    report = Report.from_json((FORMAT_1 / "report.json").read_text()).to_dict()
    (finding,) = report["findings"]
    assert finding["source_rows"] is finding["examples"][0]["source_row"] is report["diagnosis"]["host"] is None
    assert report["outcome"] is None and finding["unnumbered"] is False


def test_a_loss_that_an_older_release_did_not_record_is_not_shown_as_nan(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-replay", tmp_path / "run")
    title = cli("show", folder, "--step", 1).stdout.splitlines()[0]
    assert title.startswith("step 1: 4 rows, gradient norm ") and "nan" not in title


def test_a_run_folder_of_format_1_opens_whole_and_is_diagnosed_again(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    (record,) = records_of(attempt_at(folder))
    assert (record.status.step, record.status.phase, record.ending.failure.kind) == (2, "forward", "index")
    assert (record.steps[2][0], record.windows[2].batches) == ([4, 5, 6, 7], [2])
    assert record.windows[2].rng[0] == record.windows[1].rng[0] is not None
    assert recorded_rows(record.batches[1]) == tiny.causal_rows(8)[:4]
    assert decode(record.batches[2].collated)["input_ids"][1, 2] == tiny.VOCAB
    diagnosis = diagnose(folder).diagnosis
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.position) == ("bad-sample", [5], 2)


def test_a_killed_run_of_format_2_opens_whole_and_is_diagnosed(tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    (record,) = records_of(attempt_at(folder))
    os.utime(record.path / "status.bin", (0, 0))  # A checkout makes it look like a sign of life from another machine.
    assert (record.status.step, record.status.phase, record.status.batch, record.ending) == (3, "backward", 5, None)
    assert {step: ids for step, (ids, _) in record.steps.items()} == {
        1: [0, 1, 2, 3],
        2: [4, 5, 6, 7],
        3: [8, 9, 10, 11],
    }
    assert record.windows[3].batches == [5, 6] and record.windows[3].rng[0] == record.windows[1].rng[0] is not None
    assert recorded_rows(record.batches[5]) == tiny.causal_rows(16)[8:10] and record.batches[5].collated is None
    assert decode(record.batches[1].collated)["input_ids"].shape == (2, 16) and recorded_rows(record.batches[-1])
    diagnosis = diagnose(folder).diagnosis
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.suspects) == ("inconclusive", [], [8, 9])


def with_a_capsule(fixture, tmp_path):
    attempt = attempt_at(shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "run"))
    written = records_of(attempt)[0].meta.libraries
    same = all(version(name).split("+")[0] == written[name].split("+")[0] for name in ("torch", "transformers"))
    if not same or sys.version_info[:2] != (3, 11):
        pytest.skip(f"a capsule needs the versions that wrote it: Python 3.11 and {written}")
    return attempt


@pytest.fixture
def crashed(tmp_path):
    """From 0.2.1: row 10 fails in a way that no rule knows, with a stock collator; the trainer holds a Sentinel."""
    return with_a_capsule("format-2-replay", tmp_path)


def test_a_crash_of_format_2_is_replayed_from_its_capsule_to_its_row(crashed):
    (record,) = records_of(crashed)
    assert record.batches[record.status.batch].collated is None
    assert diagnose(crashed).diagnosis.rows == [10]
    (crashed / "report.json").unlink()
    shutil.rmtree(crashed / "reproducer")
    assert diagnose(crashed).diagnosis.verdict == "inconclusive"  # Only a replay can name the row.
    diagnosis = diagnose(crashed, trust=True).diagnosis
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.step) == ("bad-sample", [10], 3)


def test_a_stored_reproducer_still_fails_the_same_way(crashed):
    def reproduce():
        logging.getLogger("transformers.trainer_callback").addHandler(warned := BufferingHandler(10))
        with pytest.raises(RuntimeError, match="the custom kernel gave up"):
            runpy.run_path(str(crashed / "reproducer/reproduce.py"))
        assert not warned.buffer

    assert in_child(reproduce) == 0


def test_a_spike_and_a_crash_that_0_3_0_recorded_are_replayed_to_their_rows(tmp_path):
    """Row 161 has a target of 40 among targets near 1, and the model raises on row 190. Neither was diagnosed."""
    report = diagnose(with_a_capsule("format-2-spike", tmp_path), trust=True)
    (spike,) = (finding for finding in report.findings if finding.rule == "spike")
    assert (spike.step, spike.rows, spike.source_rows) == (41, [161], [161])
    assert (report.diagnosis.verdict, report.diagnosis.source_rows, report.diagnosis.step) == ("bad-sample", [190], 48)
