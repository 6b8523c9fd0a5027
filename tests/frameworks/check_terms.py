"""Through each framework's own launcher: its keys, its fixes, the modes of `run`, and the guide's transcripts."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import transformers as hf
import yaml

import hf_sentinel
from hf_sentinel import diagnose
from hf_sentinel.frameworks import FRAMEWORKS
from tests.end_to_end.test_docs import squeezed
from tests.frameworks import check_axolotl, check_llamafactory, check_swift, harness
from tests.support import chat

PACKAGE, GUIDE = Path(hf_sentinel.__file__).parent, harness.HERE.parents[1] / "docs/guides/frameworks.md"
NAMES = [name for name in FRAMEWORKS if name in ["trl", *os.environ.get("FRAMEWORKS", " ".join(FRAMEWORKS)).split()]]
STEPS, POSITIONS, LINE = 12, 64, 42
ONE_EPOCH = {"max_steps": STEPS, "save_steps": 2, "eval_steps": STEPS, "output_dir": "out"}
BY_FOUR = ONE_EPOCH | {"per_device_train_batch_size": 4}
TRL = {
    "model_name_or_path": "model", "datasets": [{"path": "json", "data_files": "chat-train.jsonl"}], "max_length": 160,
    "use_cpu": True, "bf16": False, "report_to": "none",
}  # fmt: skip


@dataclass
class Launcher:
    command: str
    settings: dict
    fix: str
    """The report gives this line for the planted fault."""
    arguments: str
    """This Python sets `names` to the framework's own arguments."""


LAUNCHERS = {
    "llamafactory": Launcher(
        "llamafactory-cli train x.yaml",
        check_llamafactory.COMMON | BY_FOUR,
        "resize_vocab: true  # in x.yaml",
        "from llamafactory.hparams.parser import _TRAIN_ARGS as kinds; "
        "names = [name for kind in kinds for name, field in kind.__dataclass_fields__.items() if field.init]",
    ),
    "swift": Launcher(
        "swift sft x.yaml",
        check_swift.COMMON | BY_FOUR | {"add_version": True},
        "model: model-resized  # in x.yaml",
        "from swift.arguments import SftArguments; names = SftArguments.__dataclass_fields__",
    ),
    "axolotl": Launcher(
        "axolotl train x.yaml --launcher python",
        check_axolotl.COMMON | ONE_EPOCH | {"micro_batch_size": 4, "seed": 1},
        f"sequence_len: {POSITIONS}  # in x.yaml",
        "from axolotl.utils.schemas.config import AxolotlInputConfig; names = AxolotlInputConfig.model_fields",
    ),
    "trl": Launcher(
        "trl sft --config x.yaml",
        TRL | BY_FOUR,
        "model_name_or_path: model-resized  # in x.yaml",
        "from trl.scripts.sft import make_parser; names = [action.dest for action in make_parser()._actions]",
    ),
}


class Project:
    """A user's folder, in which line 42 holds a token beyond the table.

    Axolotl resizes the table by itself, so there that line is longer than the model's positions.
    """

    def __init__(self, name, folder):
        self.name, self.folder, self.launcher = name, folder, LAUNCHERS[name]
        harness._write_inputs(folder)
        rows, tokens = [{"messages": chat.conversation(number)} for number in range(48)], len(chat.tokenizer())
        rows[LINE - 1]["messages"][1]["content"] = "Ask the <tool> for that." * (6 if name == "axolotl" else 1)
        harness._write_rows(folder / "chat-train.jsonl", rows)
        if name == "axolotl":
            sizes = {"vocab_size": tokens, "n_positions": POSITIONS, "n_embd": 16, "n_layer": 1, "n_head": 2}
            hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)).save_pretrained(folder / "model")
        else:
            stored = json.loads((path := folder / "model/tokenizer.json").read_text())
            stored["added_tokens"].append(stored["added_tokens"][-1] | {"id": tokens, "content": "<tool>"})
            path.write_text(json.dumps(stored))
        form = check_llamafactory.FORMS["chat"]
        described = {split: form | {"file_name": f"{split}.jsonl"} for split in ("chat-train", "chat-eval")}
        (folder / "dataset_info.json").write_text(json.dumps(described))
        (folder / "x.yaml").write_text(yaml.safe_dump(self.launcher.settings))

    def shell(self, command, status=0, *, shown_for=None):
        """Return all that the command has put on the screen. The guide shows it for the framework that is named."""
        venv = Path(sys.prefix) if self.name == "trl" else harness.Framework(self.name, {}, list).environment
        variables = os.environ | harness._OFFLINE | {"HF_HOME": str(self.folder / "hub")}
        variables["PATH"] = f"{venv / 'bin'}{os.pathsep}{variables['PATH']}"
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run(
            command, shell=True, cwd=self.folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, timeout=900,
        )  # fmt: skip
        with open(self.folder / "screen.log", "a") as log:
            log.write(f"$ {command}\n{done.stdout}")
        assert done.returncode == status, done.stdout[-8000:]
        screen = done.stdout.replace(f"{self.folder}/", "")
        if self.name == shown_for:
            [shown] = re.findall(rf"\n\$ {re.escape(command)}\n(.*?)```", GUIDE.read_text(), re.DOTALL)
            assert [part for part in shown.split("…") if squeezed(part) not in squeezed(screen)] == [], screen[-8000:]
        return screen

    def paste(self, fix):
        """Put each line of a fix where its comment says, or else run it."""
        for line in fix:
            if line.endswith("  # in x.yaml"):
                self.configure(line)
            elif not line.startswith("#"):
                self.shell(line)

    def configure(self, text):
        path = self.folder / "x.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(text)))

    @property
    def output(self):
        """ms-swift makes a new folder inside `out` at each start."""
        return max((self.folder / "out").glob("v*"), default=self.folder / "out")

    def assert_finished(self):
        assert diagnose(self.output).status == "finished" and (self.output / f"checkpoint-{STEPS}").is_dir()

    def skipped(self):
        skips = map(json.loads, (self.output / "_sentinel/skipped.jsonl").read_text().splitlines())
        return [os.path.basename(source) for skip in skips for source in skip["sources"]]


@pytest.fixture(params=NAMES)
def project(request, tmp_path):
    return Project(request.param, tmp_path)


def settings_of_fixes():
    """Return each field of `TrainingArguments` that the source names in a `Setting`."""
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Setting")
    names = {node.value for call in calls for node in ast.walk(call.args[0]) if isinstance(node, ast.Constant)}
    return names & hf.TrainingArguments.__dataclass_fields__.keys()


def test_every_key_is_one_of_the_frameworks_own_arguments(project):
    framework, ours = FRAMEWORKS[project.name], settings_of_fixes()
    theirs = set(project.shell(f"python -c '{project.launcher.arguments}; print(*names)'").splitlines()[-1].split())
    values = {"adapter.modules_to_save": ["lm_head"], "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    keys = {name: framework.keys_for(name, values.get(name, 1)) for name in {*ours, *framework.keys}}
    printed = {key for some in keys.values() for key, value in some.items() if value is not None}
    assert "learning_rate" in ours and {framework.model_key, *framework.refused_beside.values(), *printed} <= theirs
    assert not {name for name in ours & theirs if not (keys[name] or name in framework.keys)}


def fix_on(screen):
    [fix] = re.findall(r"^   = fix: (.*?)\n\n", screen, re.DOTALL | re.MULTILINE)
    return [line.strip() for line in fix.splitlines()]


def open_the_door(project):
    """Attach Sentinel as the guide says, without `run`, and return the command that then trains."""
    text = GUIDE.read_text().partition("## Without `run`")[2].partition(f"### {FRAMEWORKS[project.name].title}\n")[2]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text.partition("\n##")[0], re.DOTALL):
        if language == "python":
            (project.folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "yaml":
            project.configure(block)
        else:
            command = block.strip() + " --launcher python" * (project.name == "axolotl")
    return command


def test_a_restart_resumes_without_the_row_and_the_printed_fix_mends_it(project):
    command = f"HF_SENTINEL_PREFLIGHT=0 hf-sentinel run --restarts 1 -- {project.launcher.command}"
    screen = project.shell(command, shown_for="swift")
    assert screen.count("verdict[bad-sample]") == 1 and "Traceback" not in screen, screen[-8000:]
    assert "resuming from" in screen and re.search(r"resume_from_checkpoint: \S+  # in x.yaml", screen), screen[-8000:]
    project.assert_finished()
    assert project.skipped() == [f"chat-train.jsonl:{LINE}"]

    fix = fix_on(screen)
    assert project.launcher.fix in fix
    shutil.rmtree(project.folder / "out")
    setting, dropping = fix[: (at := fix.index("# or else drop the rows:"))], fix[at:]
    if project.name == "trl":  # It has no door, and its setting is the one that ms-swift tries.
        project.paste(dropping)
        project.configure("datasets: [{path: json, data_files: chat-train-clean.jsonl}]")
        command = f"hf-sentinel run -- {project.launcher.command}"
    else:
        project.paste(setting)
        command = open_the_door(project)
    assert "no errors" in project.shell(command)
    project.assert_finished()


@pytest.mark.sampled(one_in=2)
def test_a_rehearsal_skips_the_row_and_leaves_nothing(project):
    command = project.launcher.command.removesuffix(" --launcher python")
    screen = project.shell(
        f"HF_SENTINEL_ON_BAD_ROW=skip hf-sentinel run --rehearse -- {command}", 0, shown_for="axolotl"
    )
    assert all(f"\nok[{stage}]" in screen for stage in ("costliest-batch", "save", "load")), screen[-8000:]
    assert re.search(rf"--> .*chat-train.jsonl:{LINE}\b", screen) and "verdict[" not in screen, screen[-8000:]
    assert not list(project.folder.glob("out/**/*.*"))


@pytest.mark.parametrize("project", ["trl"], indirect=True)
def test_the_preflight_alone_offers_a_key_and_a_cleaned_file(project):
    """`check_losses.py` runs `--preflight-only` through the other launchers."""
    fix = fix_on(project.shell(f"hf-sentinel run --preflight-only -- {project.launcher.command}", 1, shown_for="trl"))
    assert project.launcher.fix in fix and f"hf-sentinel clean chat-train.jsonl --drop-lines {LINE} " in fix[-2]
    assert not list(project.folder.glob("out/**/*.*"))


@pytest.mark.slow
@pytest.mark.parametrize("project", {"llamafactory"} & {*NAMES}, indirect=True)
def test_on_two_ranks_the_report_comes_once_and_last(project):
    """Both of its launchers, its own and torchrun, would end with a traceback."""
    command = f"FORCE_TORCHRUN=1 NPROC_PER_NODE=2 hf-sentinel run -- {project.launcher.command}"
    screen = project.shell(command, 1, shown_for="llamafactory")
    before, mark, report = screen.partition("\nerror[")
    assert mark and "error[" not in report and "Traceback" not in screen and "exitcode: 1" in before, screen[-8000:]
    assert report.splitlines()[-1].startswith("the run was stopped: 1 error") and project.launcher.fix in fix_on(screen)
