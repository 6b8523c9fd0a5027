"""Spikes in real runs: noticing them, proving their rows, skipping them, and showing them."""

import json
import logging
import random
import re

import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from hf_sentinel import InputError, Report, Sentinel, diagnose
from hf_sentinel.recording import places, trust
from hf_sentinel.recording.folder import attempt_at
from tests.support import counting, preference, tiny
from tests.support.kinds import NEW_TRL
from tests.support.ranks import DDP, results
from tests.support.runs import skipped, stream_of
from tests.support.scaling import train_with_a_scaler

pytestmark = pytest.mark.trainer
STEPS, BAD = 90, 321
STEP = counting.step_of(BAD)
ITS_ROWS = [320, 321, 322, 323]


def spikes_of(folder):
    return [finding for finding in diagnose(folder).findings if finding.rule == "spike"]


def recorded(folder, pattern):
    return [*folder.rglob(pattern), *places.cached(attempt_at(folder)).rglob(pattern)]


def blamed(folder):
    return {finding.step: finding.source_rows for finding in spikes_of(folder)}


def trained(folder, *noisy, steps=STEPS, options=(), **arguments):
    trainer = counting.trainer(folder, counting.rows(steps, *noisy), counting.sentinel(**dict(options)), **arguments)
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    """A finished run from a file, and the report that it left before any diagnosis."""
    folder = tmp_path_factory.mktemp("spiked")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in counting.rows(STEPS, BAD)))
    dataset = Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder / "cache"))
    counting.trainer(folder, dataset, Sentinel(ignore=["eos-never-target", "duplicate-rows"])).train()
    return folder, Report.from_json((folder / "_sentinel/report.json").read_text())


def test_until_a_replay_the_rows_are_only_suspects(spiked):
    (finding,) = spiked[1].findings
    assert (finding.rule, finding.severity, finding.step) == ("spike", "warning", STEP)
    assert (finding.rows, finding.source_rows, finding.suspects) == ([], [], ITS_ROWS)


def test_diagnose_proves_the_row_and_its_fix_ends_the_spike(spiked, tmp_path, cli):
    (finding,) = spikes_of(spiked[0])
    assert (finding.step, finding.rows, finding.source_rows, finding.suspects) == (STEP, [BAD], [BAD], [])
    assert "the weights of that step" in finding.evidence[0]
    assert finding.examples[0].source.endswith(f"rows.jsonl:{BAD + 1}")
    assert json.loads((spiked[0] / "_sentinel/report.json").read_text())["findings"][0]["rows"] == [BAD]
    assert cli("diagnose", spiked[0]).exit_code == 0
    scope = {"dataset": Dataset.from_list(counting.rows(STEPS, BAD))}
    exec(finding.fix, scope)
    counting.trainer(tmp_path, scope["dataset"], counting.sentinel()).train()
    assert spikes_of(tmp_path) == []


def test_show_marks_the_tokens_that_carry_the_loss(spiked, cli):
    (row,) = json.loads(cli("show", spiked[0], "--format", "json").stdout)["rows"]
    marked = set(row["grids"][0]["faults"])
    assert row["row"] == BAD and len(marked) >= 5 and marked <= set(range(4, 12))


def test_show_lists_the_rows_of_any_step(spiked, cli):
    shown = json.loads(cli("show", spiked[0], "--step", 2, "--format", "json").stdout)
    assert [row["row"] for row in shown["rows"]] == [4, 5, 6, 7] and shown["loss"] > 0
    text = cli("show", spiked[0], "--step", STEP).stdout
    assert "a spike" in text and re.findall(r"rows.jsonl:(\d+)", text) == [str(row + 1) for row in ITS_ROWS]
    beyond = cli("show", spiked[0], "--step", STEPS + 1)
    assert beyond.exit_code == 2 and f"steps 1 to {STEPS}" in beyond.stderr
    assert cli("show", spiked[0], 3, "--step", 2).exit_code == 2
    idle = cli("show", spiked[0], "--step", 2, "--max-length", 8, "--model", "m")
    assert idle.exit_code == 2 and "--max-length" in idle.stderr and "--model" in idle.stderr


def test_show_offers_no_flag_for_content_that_was_not_recorded(tmp_path, cli):
    tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(8), Sentinel(record="ids", excerpts=False)).train()
    shown = cli("show", tmp_path, "--step", 1)
    assert shown.exit_code == 0 and "train[" in shown.stdout and "--" not in shown.stdout + shown.stderr
    assert "--all has no tokens to show" in cli("show", tmp_path, "--step", 1, "--all").stderr


def test_the_page_links_each_mark_to_its_rows(spiked):
    report = diagnose(spiked[0])
    for page in (report.to_html(), report._repr_html_()):
        targets = re.findall(r'href="([^"]*)"', page)
        assert page.count("<polyline") == 2 and "<script" not in page and f"{BAD} (proven)" in page
        assert targets and all(f'id="{target[1:]}"' in page for target in targets)


def test_noticing_changes_nothing_and_is_told_once(tmp_path, caplog):
    plain = counting.trainer(tmp_path, counting.rows(STEPS, BAD))
    plain.train()
    expected = tiny.outcome(plain)
    with caplog.at_level(logging.WARNING, "hf_sentinel"):
        watched = trained(tmp_path, BAD)
    assert tiny.outcome(watched) == expected and watched.state.log_history[-1]["sentinel/spikes"] == 1
    assert caplog.messages == [f"look at: 1 spike, at step {STEP}. To find the rows: hf-sentinel diagnose {tmp_path}"]


def test_warm_up_epochs_short_batches_and_overflows_are_no_spikes(tmp_path, caplog):
    rows = counting.rows(30)[:-3]
    trainer = counting.trainer(tmp_path, rows, counting.sentinel(), num_train_epochs=4, warmup_steps=40)
    trainer.args.lr_scheduler_type = "linear"
    with caplog.at_level(logging.WARNING, "hf_sentinel"):
        train_with_a_scaler(trainer, init_scale=2.0**120, growth_interval=3)
    assert not all(torch.tensor(entry.get("grad_norm", 0)).isfinite() for entry in trainer.state.log_history[20:])
    assert caplog.messages == [] and not recorded(tmp_path, "spike*") and not recorded(tmp_path, "capsule.bin")


def test_two_rows_are_both_named_under_accumulation(tmp_path):
    trained(tmp_path, 320, 323, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert blamed(tmp_path) == {STEP: [320, 323]}


def test_a_spike_that_the_random_state_made_is_neither_a_row_nor_divergence(tmp_path):
    class Unlucky(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (30 if torch.rand(()) < 0.02 else 1)

    trained(tmp_path, trainer_class=Unlucky)
    assert {(tuple(one.rows), "chance had a part" in one.evidence[-1]) for one in spikes_of(tmp_path)} == {((), True)}


def test_a_change_of_data_is_no_single_row(tmp_path):
    trained(tmp_path, *ITS_ROWS)
    (finding,) = spikes_of(tmp_path)
    assert (finding.rows, finding.suspects) == ([], ITS_ROWS) and "no single row" in finding.message


@pytest.mark.parametrize("own_weights", [True, False])
def test_a_run_that_diverges_blames_no_row(tmp_path, own_weights):
    class Surge(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if state.global_step >= 80 else ():
                group["lr"] = 0.5

    sentinel = counting.sentinel(snapshot_steps=None if own_weights else 0)
    counting.trainer(tmp_path, counting.rows(90), sentinel, Surge(), save_strategy="steps", save_steps=75).train()
    found = spikes_of(tmp_path)
    assert found and not any(finding.rows for finding in found)
    assert "diverging" in found[0].message and "learning_rate=" in found[0].fix


def test_weights_that_know_nothing_yet_name_no_sound_row(tmp_path):
    trained(tmp_path, 241, BAD, options={"snapshot_steps": 0})
    found = spikes_of(tmp_path)
    assert {row for finding in found for row in finding.rows} <= {241, BAD}
    assert found and all("initial weights" in finding.evidence[0] for finding in found)


def test_without_its_own_weights_the_replay_says_which_it_used(tmp_path):
    trained(tmp_path, BAD, options={"snapshot_steps": 0}, save_strategy="steps", save_steps=60)
    (finding,) = spikes_of(tmp_path)
    assert finding.rows == [BAD] and "checkpoint-60" in finding.evidence[0] and not recorded(tmp_path, "spike*rs")


def test_a_resumed_run_knows_its_level_and_its_earlier_spikes(tmp_path, cli):
    trained(tmp_path, 241, BAD, save_strategy="steps", save_steps=78, max_steps=79)
    resumed = counting.trainer(tmp_path, counting.rows(STEPS, 241, BAD), counting.sentinel())
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-78"))
    assert blamed(tmp_path) == {61: [241], STEP: [BAD]}
    assert "train[7]" in cli("show", tmp_path, "--step", 2).stdout


def test_only_the_worst_few_are_kept(tmp_path):
    noisy = range(241, 800, 80)
    trained(tmp_path, *noisy, steps=200)
    report = diagnose(tmp_path)
    assert len(report.findings) == len(recorded(tmp_path, "spike-*.safetensors")) == 5
    assert {row for finding in report.findings for row in finding.rows} < set(noisy)
    assert "lesser spikes" in report.notes[0]


def test_the_batches_of_all_spikes_stay_within_record_bytes(tmp_path):
    trained(tmp_path, *range(241, 800, 80), steps=200, options={"record_bytes": 1 << 16})
    sizes = [path.stat().st_size for path in recorded(tmp_path, "spike-*.bin")]
    assert sizes and sum(sizes) <= 1 << 16


def test_a_crash_does_not_hide_an_earlier_spike(tmp_path):
    rows = counting.rows(STEPS, BAD)
    rows[350] = tiny.overlong(rows[350])
    with pytest.raises(IndexError):
        counting.trainer(tmp_path, rows, counting.sentinel(diagnose=False)).train()
    assert blamed(tmp_path) == {STEP: [BAD]} and diagnose(tmp_path).diagnosis.rows == [350]


def test_a_mislabelled_row_is_named(tmp_path):
    rng = random.Random(0)
    rows = [{"input_ids": [4 + row % 2, *tiny.ids(rng)], "labels": row % 2} for row in range(STEPS * 4)]
    rows[BAD]["labels"] ^= 1
    counting.trainer(tmp_path, rows, counting.sentinel(), model=tiny.bert(), learning_rate=5e-3).train()
    assert {row for rows in blamed(tmp_path).values() for row in rows} == {BAD}


@NEW_TRL
def test_a_pair_that_is_the_wrong_way_round_is_named(tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": preference.words(counting.sequence(rng)), "chosen": " w30 w31 w32", "rejected": " w40 w41 w42"}
        for _ in range(STEPS * 4)
    ]
    rows[BAD] |= {"chosen": rows[0]["rejected"], "rejected": rows[0]["chosen"]}
    preference.trainer("DPO", tmp_path, rows, counting.sentinel(), num_train_epochs=2, **counting.ARGUMENTS).train()
    assert {row for rows in blamed(tmp_path).values() for row in rows} == {BAD}


def test_under_lora_only_the_adapters_are_kept(tmp_path):
    base = trained(tmp_path / "base").model
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    trained(tmp_path, 121, steps=32, model=model, learning_rate=1e-3)
    (kept,), (initial,) = recorded(tmp_path, "spike-*.safetensors"), recorded(tmp_path, "initial.safetensors")
    assert blamed(tmp_path) == {31: [121]} and kept.stat().st_size < initial.stat().st_size / 4


@NEW_TRL
@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_in_a_pack_only_the_guilty_row_is_named(tmp_path, cli, strategy):
    rows = [{"input_ids": row["input_ids"]} for row in counting.rows(90)]
    rows[200]["input_ids"] = counting.noise(random.Random(1))
    arguments = {"packing": True, "packing_strategy": strategy, "max_length": 32, "per_device_train_batch_size": 2}
    arguments |= {"bf16": False, "num_train_epochs": 2, "gradient_checkpointing": False}
    config = trl.SFTConfig(str(tmp_path), **tiny.ARGUMENTS | counting.ARGUMENTS | arguments)
    trl.SFTTrainer(
        tiny.llama(), config, None, Dataset.from_list(rows), None, tiny.tokenizer(), callbacks=[counting.sentinel()]
    ).train()
    found = spikes_of(tmp_path)
    assert {row for finding in found for row in finding.source_rows} == {200}
    assert all("[200]" in finding.fix for finding in found if finding.rows)
    assert strategy != "bfd" or any("had upset the weights" in finding.message for finding in found)
    assert {row["row"] for row in json.loads(cli("show", tmp_path, "--format", "json").stdout)["rows"]} == {200}


@pytest.mark.parametrize("options", [{"record": "ids"}, {"excerpts": False}], ids=str)
def test_the_privacy_settings_hold(tmp_path, cli, options):
    trained(tmp_path, BAD, options=options)
    commands = [("diagnose",), ("diagnose", "--format", "html"), ("show",), ("show", "--step", STEP, "--all")]
    told = "".join(cli(name, tmp_path, *rest).stdout for name, *rest in commands)
    files = recorded(tmp_path, "*")
    told += "".join(path.read_text() for path in files if path.suffix == ".json" and path.name != "tokenizer.json")
    assert f"train[{BAD}]" in told and not re.search(r"\bw\d\d\b", told)
    assert any(path.match("spike-*") for path in files) == ("excerpts" in options)


def test_the_model_of_another_user_is_replayed_only_on_trust(tmp_path, monkeypatch):
    trained(tmp_path, BAD)
    monkeypatch.setattr(trust, "_key", lambda _: b"another user's")
    (finding,) = spikes_of(tmp_path)
    assert not finding.rows and "--trust" in finding.fix
    (finding,) = diagnose(tmp_path, trust=True).findings
    assert finding.rows == [BAD], finding.evidence


class DropsUpdates(hf.TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 in self.steps:
            model.zero_grad()


def test_skip_drops_that_update_and_no_other(tmp_path):
    expected = counting.trainer(tmp_path, counting.rows(STEPS, BAD), DropsUpdates(STEP))
    expected.train()
    outcome = tiny.outcome(expected)
    assert tiny.outcome(trained(tmp_path, BAD, options={"on_spike": "skip"})) == outcome
    assert skipped(tmp_path) == ITS_ROWS and blamed(tmp_path) == {STEP: [BAD]}
    assert 'class="skip"' in diagnose(tmp_path).to_html()


def test_an_update_is_dropped_under_a_scaler_too(tmp_path):
    outcomes = []
    for callback in (DropsUpdates(STEP), counting.sentinel(on_spike="skip")):
        train_with_a_scaler(trainer := counting.trainer(tmp_path, counting.rows(STEPS, BAD), callback), init_scale=8.0)
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1] and skipped(tmp_path) == ITS_ROWS


def test_at_the_cap_skipping_ends_and_training_goes_on(tmp_path, caplog):
    trainer = trained(tmp_path, 241, BAD, options={"on_spike": "skip", "max_skipped": 6})
    assert trainer.state.global_step == STEPS and skipped(tmp_path) == [240, 241, 242, 243]
    assert f"from step {STEP} on no spike is skipped" in caplog.text


def test_bad_options_are_refused_and_the_rule_can_be_ignored(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'skip'"):
        Sentinel(on_spike="skipp")
    with pytest.raises(InputError, match="out of ignore"):
        Sentinel(on_spike="skip", ignore=["spike"])
    trained(tmp_path, BAD, options={"ignore": ["spike"]})
    assert spikes_of(tmp_path) == []


@pytest.mark.parametrize("dispatched", [False, True])
def test_two_ranks_drop_the_update_together_and_the_row_is_proven(tmp_path, dispatched):
    def both():
        outcomes = []
        for callback in (DropsUpdates(STEP), counting.sentinel(on_spike="skip")):
            rows = [{name: ids[:8] for name, ids in row.items()} for row in counting.rows(STEPS, 323)]
            arguments = {"per_device_train_batch_size": 2, "max_steps": STEPS, **DDP}
            trainer = counting.trainer(tmp_path, stream_of(rows) if dispatched else rows, callback, **arguments)
            trainer.train()
            outcomes.append(tiny.outcome(trainer)[0])
        return outcomes

    assert len({weights for outcomes in results(tmp_path, both) for weights in outcomes}) == 1
    assert sorted(skipped(tmp_path)) == ITS_ROWS and blamed(tmp_path) == {STEP: [323]}
