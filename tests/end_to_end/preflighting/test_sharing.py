"""Ranks scan each row once between them, and find what one process finds."""

import json
import os
import pickle
import random
from pathlib import Path
from unittest import mock

import datasets
import PIL.Image
import pytest
import torch
from click.testing import CliRunner

from hf_sentinel import Sentinel, diagnose
from hf_sentinel.api import plan_scan
from hf_sentinel.checking.tally import Totals
from hf_sentinel.cli import main
from hf_sentinel.contract import named
from hf_sentinel.data import arrow
from hf_sentinel.data.chat.split import ChatSplit
from hf_sentinel.preflighting.one_split import scan_split
from hf_sentinel.preflighting.options import Options
from hf_sentinel.preflighting.scanning import media, parallel
from hf_sentinel.ranks import Ranks
from tests.support import chat, tiny
from tests.support.processes import on_ranks
from tests.support.ranks import DDP
from tests.support.runs import stopped, with_bad_id
from tests.support.supervised import use_as_command

pytestmark = pytest.mark.trainer
RANKS, ROWS = 3, 96


def on_each_rank(folder, function):
    """Each rank stands for a machine, with a cache and a number of cores of its own."""

    def run():
        rank = int(os.environ["RANK"])
        os.environ["HF_SENTINEL_CACHE"] = str(folder / f"cache-{rank}")
        with mock.patch.object(parallel, "_cores", lambda: 1 + RANKS * rank):
            (folder / f"result-{rank}").write_bytes(pickle.dumps(function()))
        torch.distributed.barrier()

    assert on_ranks(RANKS, run) == [0] * RANKS
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(RANKS)]


def with_shares(function):
    """Return the function's result, and for each scan the sizes of each rank's pieces, as the first rank got them."""
    scans, merged = [], Totals.merged

    def noting(shares):
        scans.append([dict(share.sizes) for share in shares])
        return merged(shares)

    with mock.patch.object(Totals, "merged", noting), mock.patch.object(arrow, "PIECE_BYTES", 1000):
        return function(), scans


def assert_scanned_once(shares):
    pieces = [piece for share in shares for piece in share]
    assert len(shares) == RANKS and all(shares) and len(pieces) == len(set(pieces))
    assert sum(size for share in shares for size in share.values()) == ROWS


def faulty_rows():
    rows = with_bad_id(tiny.causal_rows(ROWS), 3, 20, 41, 95)
    rows[60:90] = rows[5:15] * 3
    return rows


def findings_of_a_run(folder, rows, **arguments):
    report = stopped(tiny.trainer(folder, tiny.gpt2(), rows, Sentinel(), **arguments)).to_dict()
    return {key: report[key] for key in ("findings", "splits", "notes", "gaps")}


@pytest.mark.parametrize("made_by_code", [True, False])
@pytest.mark.sampled(one_in=2)
def test_a_run_scans_each_row_once_and_finds_what_one_process_does(tmp_path, made_by_code):
    rows = torch.utils.data.Subset(faulty_rows(), range(ROWS)) if made_by_code else faulty_rows()
    alone = findings_of_a_run(tmp_path / "alone", rows)
    assert [one["rows"] for one in alone["findings"]] == [[3, 20, 41, 95], list(range(60, 90))]
    outcomes = on_each_rank(tmp_path, lambda: with_shares(lambda: findings_of_a_run(tmp_path / "out", rows, **DDP)))
    assert [found for found, _ in outcomes] == [alone] * RANKS
    assert_scanned_once(outcomes[0][1][0])
    assert not outcomes[1][1] and not outcomes[2][1]


@pytest.mark.slow
@pytest.mark.parametrize("made_by_code", [True, False])
def test_ranks_that_have_shuffled_differently_get_the_findings_of_the_first(tmp_path, made_by_code):
    def findings(folder, **arguments):
        rows = with_bad_id(tiny.causal_rows(ROWS), 3, 20, 41, 95)
        random.Random(os.environ.get("RANK", "0")).shuffle(rows)
        rows = torch.utils.data.Subset(rows, range(ROWS)) if made_by_code else rows
        return with_shares(lambda: findings_of_a_run(folder, rows, **arguments))[0]

    alone = findings(tmp_path / "alone")
    assert [one["rule"] for one in alone["findings"]] == ["token-out-of-vocab"]
    assert on_each_rank(tmp_path, lambda: findings(tmp_path / "out", **DDP)) == [alone] * RANKS


@pytest.mark.slow
def test_preflight_only_is_shared_too(tmp_path, cli, monkeypatch):
    def script():
        merged = Totals.merged
        Totals.merged = lambda shares: Path("shares").write_text(str([one.rows for one in shares])) and merged(shares)
        arrow.PIECE_BYTES = 1000
        tiny.trainer("out", tiny.gpt2(), faulty_rows(), **DDP).train()

    use_as_command(monkeypatch, script, tmp_path, RANKS)
    result = cli("run", "--preflight-only", "--format", "json", "--", "script")
    error = json.loads(result.stdout)["findings"][0]
    assert (result.exit_code, error["severity"], error["rows"]) == (1, "error", [3, 20, 41, 95])
    shares = json.loads((tmp_path / "shares").read_text())
    assert len(shares) == RANKS and all(shares) and sum(shares) == ROWS


def test_the_longest_and_the_shortest_row_keep_their_numbers(tmp_path):
    rows = [{"input_ids": [5] * {50: 2, 77: 9}.get(number, 4)} for number in range(ROWS)]

    def scan():
        plan = plan_scan(datasets.Dataset.from_list(rows), Options(), ranks=Ranks.launched())
        with mock.patch.object(arrow, "PIECE_BYTES", 200):
            totals = scan_split(plan, "train", float("inf"))
        return totals.extreme_rows(), sum(len(piece.inputs) for piece in totals.hashes.values())

    assert on_each_rank(tmp_path, scan) == [([50, 77], ROWS), ([50, 77], 0), ([50, 77], 0)]


def conversations(*with_a_typed_token):
    rows = [chat.conversation(number) for number in range(ROWS)]
    for number in with_a_typed_token:
        rows[number][1]["content"] += chat.END
    return datasets.Dataset.from_dict({"messages": rows})


def warnings_of_sft(folder, dataset, **arguments):
    trl = pytest.importorskip("trl")
    config = trl.SFTConfig(str(folder), **tiny.ARGUMENTS | arguments, max_steps=1, bf16=False)
    model, tokenizer = tiny.llama(vocab_size=500, max_position_embeddings=1024), chat.tokenizer()
    trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Sentinel()]).train()
    findings = diagnose(folder).findings if os.environ["RANK"] == "0" else []
    return [(one.rule, one.source_rows) for one in findings if one.rule == "control-token-in-text"]


@pytest.mark.slow
def test_the_chat_rules_are_shared_only_if_the_ranks_have_the_same_rows(tmp_path):
    def runs():
        rank, pieces = int(os.environ["RANK"]), ChatSplit.pieces
        same = with_shares(lambda: warnings_of_sft(tmp_path / "same", conversations(2, 33, 50, 95), **DDP))
        own = conversations(2, 33, 50, 95) if rank == 0 else conversations(*range(ROWS)).select(range(ROWS)[::-1])
        different, _ = with_shares(lambda: warnings_of_sft(tmp_path / "own", own, **DDP))
        with mock.patch.object(ChatSplit, "pieces", lambda *given: [] if rank == 1 else pieces(*given)):
            late = with_shares(lambda: warnings_of_sft(tmp_path / "late", conversations(*range(0, ROWS, 2)), **DDP))
        return same, different, late

    [((found, scans), different, ([(_, despite_a_gap)], late)), *_] = on_each_rank(tmp_path, runs)
    assert found == different == [("control-token-in-text", [2, 33, 50, 95])]
    assert_scanned_once(scans[1])
    read = {row for share in late[1] for row in rows_of(share, scans[1])}
    assert despite_a_gap == sorted(row for row in read if row % 2 == 0) and ROWS / 2 < len(read) < ROWS


def rows_of(share, shares):
    sizes = sorted(piece for one in shares for piece in one.items())
    owners = [piece for piece, size in sizes for _ in range(size)]
    return [row for row, piece in enumerate(owners) if piece in share]


def command(*words):
    return CliRunner().invoke(main, ["preflight", *map(str, words), "--format", "json"], catch_exceptions=False).stdout


@pytest.mark.slow
def test_only_the_first_rank_measures_a_named_model_and_the_others_get_its_tokenizer(tmp_path):
    tiny.gpt2().config.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    texts = [f"w5 w{4 + number} " * (20 if number in (7, 40, 90) else 2) for number in range(ROWS)]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "data", num_shards=6)
    words = tmp_path / "data", "--model", tmp_path / "model"

    def run():
        with mock.patch.object(named, "named_contract", wraps=named.named_contract) as measure:
            return with_shares(lambda: command(*words)), measure.call_count

    outcomes, alone = on_each_rank(tmp_path, run), command(*words)
    assert [count for _, count in outcomes] == [1, 0, 0]
    (printed, [shares]), _ = outcomes[0]
    assert printed == alone and json.loads(alone)["findings"][0]["rows"] == [7, 40, 90]
    assert_scanned_once(shares)


def test_each_image_is_decoded_by_one_rank(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(ROWS)]
    for number, path in enumerate(paths):
        path.write_bytes(b"no image") if number in (5, 20, 40, 90) else PIL.Image.new("RGB", (2, 2)).save(path)
    (table := tmp_path / "data.csv").write_text("image,label\n" + "".join(f"{path},0\n" for path in paths))

    def run():
        with mock.patch.object(media, "why_undecodable", wraps=media.why_undecodable) as decode:
            return command(table), [call.args[1] for call in decode.call_args_list]

    outcomes, alone = on_each_rank(tmp_path, run), command(table)
    assert outcomes[0][0] == alone and json.loads(alone)["findings"][0]["rows"] == [5, 20, 40, 90]
    assert sorted(path for _, decoded in outcomes for path in decoded) == sorted(map(str, paths))
    assert all(len(decoded) == ROWS // RANKS for _, decoded in outcomes)
