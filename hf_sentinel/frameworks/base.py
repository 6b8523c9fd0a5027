"""What a framework's file describes, and the terms in which its user changes a setting."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from hf_sentinel.messages import shell_line

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_MODELS_FILES = {"model.config": "config.json", "tokenizer": "tokenizer_config.json"}
Keys = Mapping[str, object]
"""Holds a framework's keys with their values. A key whose value is None has to be removed."""


class Launch(Struct, frozen=True, kw_only=True):
    """Says how a framework was given its settings. Of their values it holds only two, and no secret."""

    framework: str
    config: str | None = None
    in_config: tuple[str, ...] = ()
    on_command_line: tuple[str, ...] = ()
    model: str | None = None
    length: int | None = None


class Framework:
    """A program that builds the trainer from settings, so that its user has nowhere to paste Python."""

    title: ClassVar[str]
    package: ClassVar[str]
    drivers: ClassVar[tuple[str, ...]]
    """One of these files or folders of the package is on the stack while the framework trains."""
    model_key: ClassVar[str]
    keys: ClassVar[Mapping[str, str | Callable[[Any], Keys] | None]]
    """Maps a setting of ours to the framework's key, to a function that gives its keys, or to None if it has none."""
    prepares_rows: ClassVar[bool] = True
    """The framework makes ids of the rows, and drops or cuts some, before it builds a trainer."""
    usual_length: ClassVar[int | None] = None
    """It allows a row this many tokens unless told otherwise. None stands for the model's positions."""
    refused_beside: ClassVar[Mapping[str, str]] = {}
    """The framework refuses each of these keys if the key that it maps to is given."""
    takes_training_arguments: ClassVar[bool] = True
    """Any other field of `TrainingArguments` is a key under its own name."""

    def config_file(self, words: Sequence[str]) -> str | None:
        raise NotImplementedError

    def given_keys(self, words: Sequence[str], in_config: Keys) -> dict[str, str]:
        """Return the settings of the command line, which win over those of the config file."""
        return dict(flags_in(words))

    def flag(self, key: str, value: object, launch: Launch) -> str:
        values = value if isinstance(value, list) else [value]
        return shell_line([f"--{key}", *(one if isinstance(one, str) else json.dumps(one) for one in values)])

    def drives(self, file: str) -> bool:
        """Tell whether code in this file is the framework's own way to build and start a trainer."""
        home = getattr(sys.modules.get(self.package), "__file__", None)
        return bool(home) and any(Path(file).is_relative_to(Path(str(home)).with_name(one)) for one in self.drivers)

    def launch(self, words: Sequence[str]) -> Launch:
        in_config = _read(config := self.config_file(words))
        given = self.given_keys(words, in_config)
        model, length = (
            given.get(key) or in_config.get(key) for key in (self.model_key, str(self.keys["data.length"]))
        )
        return Launch(
            framework=self.package,
            config=config,
            in_config=tuple(in_config),
            on_command_line=tuple(given),
            model=str(model) if model else None,
            length=int(str(length)) if str(length).isdecimal() else self.usual_length,
        )

    def keys_for(self, setting: str, value: object) -> Keys:
        """Return the keys that make one setting of ours. They are empty if the framework has no such setting."""
        if setting == "warmup_steps":  # In each of them a ratio would win, or be refused.
            return {setting: value, "warmup_ratio": None}
        if setting in self.keys:
            key = self.keys[setting]
            return key(value) if callable(key) else {key: value} if key else {}
        return {setting: value} if self.takes_training_arguments and "." not in setting else {}


class Terms:
    """Words settings for one launch of a framework.

    A setting of ours is a field of `TrainingArguments` under its own name, or has a dot in it, as in `data.length`.
    """

    def __init__(self, framework: Framework, launch: Launch) -> None:
        self.framework, self.launch = framework, launch

    def lines(self, settings: Keys) -> list[str]:
        """Return a line to paste for each key, or no line at all if one of the settings cannot be made."""
        made = [self._lines_for(setting, value) for setting, value in settings.items()]
        return list(dict.fromkeys(line for lines in made for line in lines)) if all(made) else []

    def _lines_for(self, setting: str, value: object) -> list[str]:
        keys, given = self.framework.keys_for(setting, value), (*self.launch.in_config, *self.launch.on_command_line)
        if keys and not any(self.framework.refused_beside.get(key) in given for key in keys):
            return [self.line(key, one) for key, one in keys.items() if one is not None or key in given]
        owner, _, name = setting.rpartition(".")
        if file := _MODELS_FILES.get(owner):
            return [f"{json.dumps(name)}: {json.dumps(value)}  # in the {file} of a local copy of the model"]
        return []

    def line(self, key: str, value: object) -> str:
        if value is None:
            return f"# leave out {key} {self._place(key)}"
        if self._is_a_flag(key):
            text = self.framework.flag(key, value, self.launch)
        elif (self.launch.config or "").endswith(".json"):
            text = f"{json.dumps(key)}: {json.dumps(value)}"
        else:
            text = f"{key}: {in_yaml(value)}"
        return f"{text}  # {self._place(key)}"

    def name_of(self, setting: str) -> str | None:
        """Return the words for a setting within a sentence, such as "cutoff_len in x.yaml"."""
        if not isinstance(key := self.framework.keys.get(setting), str):
            return None
        return f"--{key}" if self._is_a_flag(key) and not self.launch.config else f"{key} {self._place(key)}"

    def _is_a_flag(self, key: str) -> bool:
        flags = self.launch.on_command_line
        return key in flags or (not self.launch.config and self.framework.model_key in flags)

    def _place(self, key: str) -> str:
        if self._is_a_flag(key):
            return "on the command line"
        return f"in {self.launch.config}" if self.launch.config else f"in {self.framework.title}'s settings"


def flags_in(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return each `--key value` or `--key=value`, with underscores in the key."""
    parts = [(word[2:].partition("="), after) for word, after in zip(words, [*words[1:], ""]) if word.startswith("--")]
    return [(key.replace("-", "_"), value if joined else after) for (key, joined, value), after in parts if key]


def in_yaml(value: object) -> str:
    """Return the value on one line. Python's own `2e-05` would be read back as a string."""
    import yaml

    return yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize, allow_unicode=True).strip()[1:-1]


def _read(config: str | None) -> Keys:
    import yaml

    with suppress(OSError, ValueError, yaml.YAMLError):
        if config and Path(config).is_file():  # A pipe has been read already, and would block.
            text = Path(config).read_bytes()
            settings = json.loads(text) if config.endswith(".json") else yaml.safe_load(text)
            return {str(key): value for key, value in settings.items()} if isinstance(settings, dict) else {}
    return {}
