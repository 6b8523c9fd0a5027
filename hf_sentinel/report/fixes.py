"""Fixes as values. `str(fix)` is Python for a script, and `worded(fix)` is what this run's user can paste."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Literal

from hf_sentinel.frameworks import current_terms
from hf_sentinel.frameworks.base import Terms
from hf_sentinel.messages import shell_line
from hf_sentinel.report.data import MAX_LISTED_ROWS, Rows

DatasetKind = Literal["editable", "indexed", "stream"]
"""Only an editable dataset has the methods of the `datasets` library. A list or a torch `Dataset` is indexed."""
_SUBSET = "from torch.utils.data import Subset; dataset = Subset(dataset, [i for i in range(len(dataset)) if {}])"
_MOST_IN_A_WARNING = 50
"""A run goes on after a warning, and its log should not fill with row numbers."""
_CALLS = {"TrainingArguments": "TrainingArguments({})", "DataLoader": "DataLoader(..., {})"}
_SAVE_RESIZED = (
    "import sys, transformers as t; old, new = sys.argv[1:]; k = t.AutoTokenizer.from_pretrained(old); "
    "m = t.AutoModelForCausalLM.from_pretrained(old); m.resize_token_embeddings(len(k)); "
    "m.save_pretrained(new); k.save_pretrained(new)"
)


@dataclass(frozen=True)
class Fix:
    note: str = field(default="", kw_only=True)
    """The note is printed as a comment after the code."""
    as_settings: Mapping[str, object] = field(default_factory=dict, kw_only=True, hash=False)
    """These settings make the same change under a framework. `frameworks/` has their names."""

    def code(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.code()}  # {self.note}" if self.note else self.code()

    def settings(self) -> Mapping[str, object]:
        return self.as_settings

    def in_terms(self, terms: Terms) -> str:
        """Return the fix for the user of a framework, who has nowhere to paste Python."""
        if not (lines := terms.lines(self.settings())):
            return self.without_a_key(terms)
        # Any other fix's note is about its Python.
        return "\n".join(lines + [f"# {self.note}"] * bool(self.note and not self.as_settings))

    def without_a_key(self, terms: Terms) -> str:
        return str(self)

    def with_edits(self, change: Callable[["DatasetFix"], "Fix"]) -> "Fix":
        """Return this fix with `change` applied to each part that edits the dataset."""
        return self


@dataclass(frozen=True)
class Words(Fix):
    """Advice that cannot be pasted, and so is printed as a comment."""

    text: str
    or_drop: str = ""
    """These words follow the text and offer to drop the rows. They are left out where that would leave too few."""

    def code(self) -> str:
        return "\n".join(f"# {line}" for line in (self.text + self.or_drop).splitlines())


@dataclass(frozen=True)
class AlsoSave(Fix):
    """Has these layers trained whole, and saved beside an adapter."""

    layers: Sequence[str]
    more: str = ""
    """These words end the advice for a script."""

    def code(self) -> str:
        return f"# add modules_to_save={quoted(list(self.layers))} to the adapter's config{self.more}"

    def in_terms(self, terms: Terms) -> str:
        lines = terms.lines({"adapter.modules_to_save": list(self.layers)})
        return "\n".join([*lines, "# keep any layers that this setting names already"])


@dataclass(frozen=True)
class Verbatim(Fix):
    """A shell command or a sentence, which is the same whatever has started the run."""

    text: str

    def code(self) -> str:
        return self.text


@dataclass(frozen=True)
class Code(Fix):
    """A line of Python on the model, the tokenizer or the trainer."""

    text: str

    def code(self) -> str:
        return self.text

    def without_a_key(self, terms: Terms) -> str:
        return _only_in_a_script(self, terms)


@dataclass(frozen=True)
class Resize(Code):
    """Gives the embedding table a row for each token of the tokenizer."""

    def settings(self) -> Mapping[str, object]:
        return {"model.resize": True}

    def without_a_key(self, terms: Terms) -> str:
        model = terms.launch.model or "MODEL"
        copy = f"{model.rstrip('/').rpartition('/')[2]}-resized"
        command = shell_line(["python", "-c", _SAVE_RESIZED, model, copy])
        why = f"# {terms.framework.title} cannot resize it, so save a resized copy (this is for a text model)"
        return "\n".join([why, command, terms.line(terms.framework.model_key, copy)])


@dataclass(frozen=True)
class Setting(Fix):
    name: str
    value: object
    owner: Literal["TrainingArguments", "DataLoader", "model.config", "tokenizer"] = "TrainingArguments"
    also: "Setting | None" = None
    """This is a further argument of the same call."""

    def code(self) -> str:
        if self.owner not in _CALLS:
            return f"{self.owner}.{self.name} = {quoted(self.value)}"
        arguments = (f"{one.name}={quoted(one.value)}" for one in (self, self.also) if one)
        return _CALLS[self.owner].format(", ".join(arguments))

    def settings(self) -> Mapping[str, object]:
        prefix = "" if self.owner == "TrainingArguments" else f"{self.owner}."
        return {prefix + one.name: one.value for one in (self, self.also) if one}

    def without_a_key(self, terms: Terms) -> str:
        return _only_in_a_script(self, terms)


@dataclass(frozen=True)
class Steps(Fix):
    """Several fixes that are applied in order."""

    steps: Sequence[Fix]
    separator: str = "\n"

    def code(self) -> str:
        return self.separator.join(map(str, self.steps))

    def without_a_key(self, terms: Terms) -> str:
        return "\n".join(step.in_terms(terms) for step in self.steps)

    def with_edits(self, change: Callable[["DatasetFix"], Fix]) -> Fix:
        return replace(self, steps=[step.with_edits(change) for step in self.steps])


@dataclass(frozen=True, kw_only=True)
class DatasetFix(Fix):
    """A fix that makes a new dataset from the user's."""

    columns: Sequence[str] = ()
    """The fix reads these columns."""
    preamble: str = ""
    """This code is printed first, and defines the names that the fix uses."""

    def new_dataset(self) -> str:
        raise NotImplementedError

    def code(self) -> str:
        return f"{self.preamble}dataset = {self.new_dataset()}"

    def as_subset(self) -> str | None:
        """Return the code for an indexed dataset, if the fix only drops rows."""
        return None

    def for_kind(self, kind: DatasetKind) -> Fix:
        if kind == "editable":
            return self
        if kind == "indexed" and (code := self.as_subset()):
            return Code(code, note=self.note)
        return Words(f"do this in the code that makes your rows; on a datasets.Dataset it would be\n{self}")

    def without_a_key(self, terms: Terms) -> str:
        return "# mend these rows in your data files, or remove them"

    def with_edits(self, change: Callable[["DatasetFix"], Fix]) -> Fix:
        return change(self)

    def uses_any(self, columns: Collection[str]) -> bool:
        return any(name in columns for name in self.columns)


@dataclass(frozen=True)
class DatasetEdit(DatasetFix):
    expression: str

    def new_dataset(self) -> str:
        return self.expression


@dataclass(frozen=True)
class KeepRows(DatasetFix):
    condition: str

    def new_dataset(self) -> str:
        return f"dataset.filter(lambda row: {self.condition})"

    def as_subset(self) -> str:
        return f"{self.preamble}keep = lambda row: {self.condition}\n{_SUBSET.format('keep(dataset[i])')}"


@dataclass(frozen=True)
class MapColumn(DatasetFix):
    column: str
    expression: str

    def new_dataset(self) -> str:
        return f"dataset.map(lambda row: {{{quoted(self.column)}: {self.expression}}})"

    def uses_any(self, columns: Collection[str]) -> bool:
        return self.column in columns or super().uses_any(columns)


@dataclass(frozen=True)
class MapColumns(DatasetFix):
    """Gives each of `columns` the value of an expression, in which `row[name]` is its old value."""

    expression: str

    def new_dataset(self) -> str:
        return f"dataset.map(lambda row: {{name: {self.expression} for name in {quoted(list(self.columns))}}})"


@dataclass(frozen=True)
class DropRows(DatasetFix):
    """The only fix that goes by row number. If the rows are many, its code looks them up in the report."""

    rows: Rows
    split: str
    warned_by: str | None = None
    """This names the rule if the rows have only a warning, and so are not among the report's bad rows."""

    def code(self) -> str:
        return self._with_rows("dataset = dataset.filter(lambda _, i: i not in {}, with_indices=True)")

    def as_subset(self) -> str:
        return self._with_rows(_SUBSET.format("i not in {}"))

    def _with_rows(self, drop: str) -> str:
        if len(self.rows) <= (_MOST_IN_A_WARNING if self.warned_by else MAX_LISTED_ROWS):
            return drop.format(list(map(int, self.rows)))
        found = f"set(report.bad_rows({quoted(self.split)}, source=True))"
        if self.warned_by:
            ours = f"(f.rule, f.split) == ({quoted(self.warned_by)}, {quoted(self.split)})"
            found = f"{{row for f in report.findings if {ours} for row in f.all_source_rows}}"
        return f"bad = {found}  # where report = hf_sentinel.preflight(...)\n{drop.format('bad')}"


@dataclass(frozen=True)
class DropLines(Fix):
    """Copies data files without some of their rows."""

    places: Sequence[tuple[str, int, int | None]]
    """Each has a file, the row's number in it, and its line if it has one to itself."""
    by_folder: Collection[str] = ()
    """These files are read as part of their folder, so their copies are written beside it."""

    def code(self) -> str:
        lines = []
        for file in dict.fromkeys(file for file, _, _ in self.places):
            rows, numbers = zip(*((row, line) for its, row, line in self.places if its == file))
            flag, chosen = ("--drop-lines", numbers) if all(numbers) else ("--drop-rows", rows)
            stem, dot, suffixes = Path(file).name.partition(".")
            names = (f"{stem}-clean{number if number > 1 else ''}{dot}{suffixes}" for number in count(1))
            copies = map((Path(file).parent if file in self.by_folder else Path(file)).with_name, names)
            copy = next(path for path in copies if not (os.path.lexists(path) or os.path.lexists(f"{path}.changes")))
            command = ["hf-sentinel", "clean", file, flag, ",".join(map(str, chosen)), "--output", str(copy)]
            use, move = f"use {copy.name} in place of {Path(file).name}", f"replace {file} with that copy"
            lines += [shell_line(command), str(Words(f"then {move if file in self.by_folder else use}"))]
        return "\n".join(lines)


RESIZE = Resize("model.resize_token_embeddings(len(tokenizer))")


def worded(fix: Fix | str, kind: DatasetKind = "editable") -> str:
    """Return a fix in the terms of whatever has started the run, or else for a script with this kind of dataset."""
    if not isinstance(fix, Fix):
        return str(fix)
    return fix.in_terms(terms) if (terms := current_terms()) else str(fix.with_edits(lambda edit: edit.for_kind(kind)))


def resume_from(checkpoint: object, note: str = "") -> Fix:
    text = f"trainer.train(resume_from_checkpoint={quoted(str(checkpoint))})"
    return Code(text, note=note, as_settings={"resume_from_checkpoint": str(checkpoint)})


def option(name: str, value: object) -> str:
    """Return an option of Sentinel's as this run's user sets it."""
    return f"HF_SENTINEL_{name.upper()}={value}" if current_terms() else f"{name}={quoted(value)}"


def _only_in_a_script(fix: Fix, terms: Terms) -> str:
    why = f"{terms.framework.title} has no setting for this; only a script of your own can do it, with"
    return str(Words(f"{why}\n{fix}"))


def cell(column: str) -> str:
    return f"row[{quoted(column)}]"


def quoted(value: object) -> str:
    """Return the value as a Python literal whose strings are in double quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {quoted(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | list) else str(value)
