"""Reads the turns of a row, whatever format it is stored in."""

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hf_sentinel.data.chat.formats import Format, has_valued_parts
from hf_sentinel.data.columns import RowFields
from hf_sentinel.data.text import check_nesting
from hf_sentinel.messages import InputError

Message = dict[str, Any]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_OBJECT = (dict, Mapping)
"""Testing for a dict first is several times quicker."""
_BESIDE_CONTENT = ("tool_calls", "function_call", "reasoning_content", "thinking", "reasoning")


class WrongKind(ValueError):
    """A value is not of the kind that its column holds in other rows."""


class Turn(NamedTuple):
    column: str
    number: int | None
    """This is the turn's place in its column's list, or None where the column holds no list."""
    message: Message
    """The template gets the turn in this form. Plain text has no role."""

    @property
    def role(self) -> object:
        return self.message.get("role")

    @property
    def text(self) -> str:
        content = self.message.get("content", "")
        if isinstance(content, list):
            return "".join(str(part.get("text") or "" if isinstance(part, Mapping) else part) for part in content)
        return str(content)

    @property
    def is_empty(self) -> bool:
        """Tell whether the turn has neither text, a tool call, reasoning nor an image."""
        if self.text.strip() or any(map(self.message.get, _BESIDE_CONTENT)):
            return False
        parts = content if isinstance(content := self.message.get("content"), list) else []
        return not any(isinstance(part, Mapping) and part.get("type", "text") != "text" for part in parts)


def turns_of(record: RowFields, form: Format) -> dict[str, list[Turn]]:
    """Return a row's turns by column, in the order in which they are spoken."""
    # KTOTrainer takes any string for true, "false" too.
    if form.label and not isinstance(label := record.get(form.label), Real | np.bool_ | None):
        raise WrongKind(f'"{form.label}" holds {_kind(label)}, not a boolean')
    turns: dict[str, list[Turn]] = {}
    if "system" in form.optional and record.get("system"):
        turns["system"] = [_said(record, "system", "system")]
    if form.alpaca and record.get("history"):
        turns["history"] = _history(record["history"])
    for column in form.columns:
        if form.alpaca:
            turns[column] = [_said(record, column, "user" if column == form.prompt else "assistant")]
        elif form.conversational:
            turns[column] = _listed(column, record[column], _speakers(form, column))
        else:
            turns[column] = [Turn(column, None, {"content": _string(record, column)})]
    for turn in (turn for some in turns.values() for turn in some) if form.renames_roles else ():
        if has_valued_parts(turn.message):
            turn.message["content"] = "".join(part["value"] for part in turn.message["content"])
    if form.alpaca and record.get("input"):
        turns["instruction"][0].message["content"] += f"\n{record['input']}"
    return turns


def template_arguments(record: RowFields, form: Format) -> dict[str, Any]:
    tools = record.get("tools")
    if isinstance(tools, str):
        try:  # ShareGPT files write "" for none, which TRL refuses in its own formats.
            check_nesting(tools, '"tools"')
            tools = json.loads(tools) if tools or not form.sharegpt else None
        except InputError as error:
            raise WrongKind(str(error)) from None
        except ValueError:
            raise WrongKind('"tools" is a string, but not one of JSON') from None
    options = record.get("chat_template_kwargs") or {}
    if not isinstance(options, _OBJECT):
        raise WrongKind(f'"chat_template_kwargs" holds {_kind(options)}, not an object')
    return {"tools": tools or None, **options}


def _string(record: RowFields, column: str) -> str:
    if not isinstance(record[column], str):
        raise WrongKind(f'"{column}" holds {_kind(record[column])}, not a string')
    return record[column]


def _said(record: RowFields, column: str, role: str) -> Turn:
    return Turn(column, None, {"role": role, "content": _string(record, column)})


def _history(pairs: object) -> list[Turn]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise WrongKind('"history" is not a list of pairs of a question and an answer')
    return [
        Turn("history", number, {"role": role} | ({} if text is None else {"content": text}))
        for number, pair in enumerate(pairs)
        for role, text in zip(("user", "assistant"), pair)
    ]


def _speakers(form: Format, column: str) -> Mapping[str, str] | None:
    """Return the roles that ShareGPT's speakers stand for, or None if the turns have roles already."""
    return None if form.shapes[column] == "turns" else SHAREGPT_ROLES if form.renames_roles else {}


def _listed(column: str, value: object, speakers: Mapping[str, str] | None) -> list[Turn]:
    if speakers is not None and isinstance(value, Mapping):
        return [Turn(column, None, _message(value, speakers))]
    if not isinstance(value, list):
        raise WrongKind(f'"{column}" holds {_kind(value)}, not a list of turns')
    for number, item in enumerate(value):
        if not isinstance(item, _OBJECT):
            raise WrongKind(f'turn {number} of "{column}" is {_kind(item)}, not an object')
    return [Turn(column, number, _message(item, speakers)) for number, item in enumerate(value)]


def _message(stored: Mapping[str, Any], speakers: Mapping[str, str] | None) -> Message:
    """Return a turn as the template gets it, without the null keys that Arrow adds and training leaves out."""
    message = {key: value for key, value in stored.items() if value is not None}
    if speakers is not None and "from" in message:
        speaker = str(message.pop("from"))
        message["role"] = speakers.get(speaker, speaker)
    if speakers is not None and "value" in message:
        message["content"] = message.pop("value")
    return message


def _kind(value: object) -> str:
    names = {list: "a list", dict: "an object", str: "a string", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")
