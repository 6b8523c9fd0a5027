"""Scripts that would die late in their run, and what a test needs to rehearse them."""

import json
import os
import re
import resource
from pathlib import Path

import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Report
from tests.support import tiny
from tests.support.supervised import use_as_command

LONG_ROW, LONG, WIDE = 137, 500, 8000
"""A batch of eight with the long row has 128 MB of logits, and a step holds three or four such tensors."""
ROOM = 250 << 20
GLOO_STACKS = 80 << 20
"""The limit also counts the stacks of the threads that a rank starts for its process groups."""
SCHEDULE = {"eval_strategy": "steps", "eval_steps": 20, "save_strategy": "steps", "save_steps": 20}
NOTHING_LATE = {"eval_strategy": "no", "save_strategy": "no"}


def limit_memory(use_cpu=True):
    """To `ROOM` more than is in use, and on the host never to more than 3 GB."""
    if not use_cpu:
        torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])
        return
    used = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmData"))
    room = ROOM + GLOO_STACKS * ("WORLD_SIZE" in os.environ)
    resource.setrlimit(resource.RLIMIT_DATA, (min((int(used.split()[1]) << 10) + room, 3 << 30),) * 2)


def rows(count=203, long=None):
    made = tiny.causal_rows(count)
    if long:
        made[LONG_ROW] = {name: (values * long)[:long] for name, values in made[LONG_ROW].items()}
    return made


def wide_model():
    return tiny.llama(vocab_size=WIDE, max_position_embeddings=8192)


def accuracy(output):
    return {"accuracy": float((output.predictions.argmax(-1) == output.label_ids).mean())}


def trainer(*callbacks, model=None, train=None, evaluate=None, metrics=accuracy, extra=None, **arguments):
    """It writes to "out", and evaluates and saves every 20 steps."""
    parts = {"eval_dataset": Dataset.from_list(evaluate or rows(50)), "compute_metrics": metrics} | (extra or {})
    return tiny.trainer("out", model or tiny.llama(), train or rows(), *callbacks, extra=parts, **SCHEDULE | arguments)


def with_a_long_row(long=LONG, **arguments):
    limit_memory(arguments.get("use_cpu", True))
    return trainer(model=wide_model(), train=rows(long=long), **{"per_device_train_batch_size": 8} | arguments)


def with_broken_metrics(**arguments):
    return trainer(
        metrics=lambda output: {"accuracy": float((output.predictions == output.label_ids).mean())}, **arguments
    )


def that_cannot_save(**arguments):
    model = tiny.llama()
    model.generation_config = hf.GenerationConfig()
    model.generation_config.temperature = 0.7  # Refused on saving, since nothing is sampled.
    return trainer(model=model, **arguments)


def contents(folder):
    """All that lies below it, and when each file was written."""
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
    }


def rehearser(folder, monkeypatch, cli):
    """A function that rehearses a script, checks that "out" is as it was, and returns the report."""

    def rehearse(script, ranks=1, **environment):
        before = (folder / "out").exists(), contents(folder / "out")
        use_as_command(monkeypatch, script, folder, ranks, **environment)
        result = cli("run", "--rehearse", "--format", "json", "--", "script")
        assert result.exit_code in (0, 1), result.output
        report, saved = Report.from_json(result.stdout), re.search("its report is in (.+)", result.stderr)[1]
        assert ((folder / "out").exists(), contents(folder / "out")) == before
        assert json.loads(Path(saved).read_text()) == report.to_dict()
        assert result.exit_code == (not report.ok)
        print(report)
        return report

    return rehearse


def stages(report):
    return {check.name: check.status for check in report.machine}


def detail(report, stage):
    return next(check.detail for check in report.machine if check.name == stage)


def note(name, value):
    """From inside a script, for `notes` to read."""
    with open(name, "a") as file:
        file.write(json.dumps([int(os.environ.get("RANK", 0)), value]) + "\n")


def notes(path, rank=0):
    return [value for who, value in map(json.loads, path.read_text().splitlines()) if who == rank]
