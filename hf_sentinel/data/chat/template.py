"""Renders a tokenizer's chat template with transformers, without loading the tokenizer's class."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hf_sentinel.data.chat.turns import Message
from hf_sentinel.data.text import Decoder, blocks
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.messages import InputError, first_line

ROLES = ("system", "developer", "user", "assistant", "tool")
_JOINED = "{% for message in messages %}{{ '\\n' if not loop.first }}{{ message.content }}{% endfor %}"
_JINJA = re.compile(r"\{[{%]")
_GENERATION = re.compile(r"\{%-?\s*generation\s*-?%\}")
_NEXT_WORD = re.compile(r"said\d+here|7070\d+0707|\Z")
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


class Rendered(NamedTuple):
    text: str
    generated: Sequence[tuple[int, int]] = ()
    """The template marks these spans with `{% generation %}`."""


TurnOutline = tuple[str, Literal["null", "empty", "text", "parts", "number", "object"], bool]
"""An outline is a turn without its words: its role, its kind of content, and whether it calls a tool."""
Fate = Literal["kept", "dropped", "call dropped", "printed", "unended", "end masked"]
"""A fate is what a template does with a turn. "printed" means that its parts appear as Python prints a list, and the
last two fates concern the token that should end an answer."""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, source: str | None = None) -> None:
        """Use `source`, or else the tokenizer's template. If there is none, the turns are joined by newlines."""
        sources = {"default": source} if source else vocabulary.chat.templates
        self.is_real = "default" in sources
        self._sources = sources if self.is_real else {"default": _JOINED}
        self._vocabulary = vocabulary
        self._marks_generation = any(map(_GENERATION.search, self._sources.values()))
        self.fates = lru_cache(4096)(self._fates)

    @cached_property
    def _render_jinja(self) -> Callable[..., Any]:
        from transformers.utils.chat_template_utils import render_jinja_template

        return render_jinja_template

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any], *, prompt: bool = False) -> Rendered:
        """Return what `apply_chat_template` gives. A `prompt` ends where the assistant is to speak."""
        if not messages:
            raise ValueError("the conversation is empty")
        source = self._sources.get("tool_use" if arguments.get("tools") else "default", self._sources["default"])
        texts, spans = self._render_jinja(
            conversations=[messages],
            chat_template=source,
            return_assistant_tokens_mask=self._marks_generation,
            **{"add_generation_prompt": prompt, **self._vocabulary.chat.special_tokens, **arguments},
        )
        return Rendered(texts[0], spans[0] if spans else ())

    def check(self) -> None:
        """Raise if the template does not compile, since that is one fault and not one in each row."""
        from jinja2 import TemplateSyntaxError

        try:
            self.render([{"role": "user", "content": "a"}], {})
        except TemplateSyntaxError as error:
            raise InputError(
                f"the chat template is not valid Jinja: line {error.lineno}: {first_line(str(error))} "
                "Give a sound one with --chat-template."
            ) from None
        except Exception:
            pass  # It may refuse this conversation and take the user's.

    def knows(self, role: object) -> bool:
        """Tell whether a role is a usual one, or one that the template names."""
        if role in ROLES or not (isinstance(role, str) and role.islower()):
            return role in ROLES
        named = rf"""role['"\]) ]*(?:\| *lower *)?(?:[=!]=|in *[\[(][^\])]*?) *['"]{re.escape(role)}['"]"""
        return any(re.search(named, source) for source in self._sources.values())

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Match the tokens that begin and end turns and texts, but not the marks of reasoning that people type."""
        usual = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
        frame = self._attempt(usual, {}).text + self._attempt([{"role": "system", "content": "a"}, *usual], {}).text
        added = [token.content for token in self._vocabulary.backend.get_added_tokens_decoder().values()]
        framing = [token for token in added if token in frame and not _REASONING.search(token)]
        named = [self._vocabulary.chat.special_tokens.get(f"{name}_token", "") for name in ("bos", "eos", "pad")]
        return _any_of(framing + named)

    @cached_property
    def _user_token_ends_answers(self) -> bool:
        """Tell whether the token that opens a user's turn also ends the answer before it, as in GLM."""
        roles = enumerate(("user", "assistant", "user"))
        text = self._attempt([{"role": role, "content": _word(at, "text")} for at, role in roles], {}).text
        following = self.control_tokens.match(text.partition(_word(1, "text"))[2])
        return following is not None and "user" in following[0].lower()

    def _fates(self, outlines: tuple[TurnOutline, ...], tools: bool) -> tuple[Fate, ...]:
        """Find each turn's fate by rendering a made-up word in it, which survives trimming, escaping and moving."""
        messages: list[Message] = []
        for number, (role, kind, calls) in enumerate(outlines):
            text = _word(number, kind)
            contents: Message = {"empty": "", "text": text, "parts": [{"type": "text", "text": text}]}
            contents |= {"number": int(_word(number, "number")), "object": {"said": text}}
            messages.append({"role": role} if kind == "null" else {"role": role, "content": contents[kind]})
            if calls:
                function = {"name": f"call{number}here", "arguments": {}}
                messages[-1]["tool_calls"] = [{"id": "a" * 9, "type": "function", "function": function}]
        tool = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
        rendered = self._attempt(messages, {"tools": [{"type": "function", "function": tool}] if tools else None})
        return tuple(self._fate(number, outline, rendered) for number, outline in enumerate(outlines))

    def _fate(self, number: int, outline: TurnOutline, rendered: Rendered) -> Fate:
        (role, kind, calls), (text, generated) = outline, rendered
        if text and calls and f"call{number}here" not in text:
            return "call dropped"
        if not text or calls or kind in ("null", "empty"):
            return "kept"
        if (at := text.find(word := _word(number, kind))) < 0:
            return "dropped"
        if role != "tool" and f"'text': '{word}'" in text:
            return "printed"
        if role != "assistant":
            return "kept"
        following = _NEXT_WORD.search(text, at + len(word))
        if not (end := self.control_tokens.search(text, at, following.start() if following else len(text))):
            return "kept" if self._user_token_ends_answers else "unended"
        inside = [stop for start, stop in generated if start <= at < stop]
        return "end masked" if inside and max(inside) <= end.start() else "kept"

    def _attempt(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> Rendered:
        """Render a made-up conversation. If the template refuses it, the text is empty."""
        try:
            return self.render(messages, arguments)
        except Exception:
            return Rendered("")


def outline_of(message: Message) -> TurnOutline:
    role, content, calls = str(message.get("role")), message.get("content"), bool(message.get("tool_calls"))
    if isinstance(content, str):
        return role, "text" if content else "empty", calls
    if isinstance(content, int | float):
        return role, "number", calls
    if not content:
        return role, "null" if content is None else "empty", calls
    return role, "parts" if isinstance(content, list) else "object" if isinstance(content, Mapping) else "text", calls


def _word(number: int, kind: str) -> str:
    return f"7070{number}0707" if kind == "number" else f"said{number}here"


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted({token for token in tokens if token.strip()}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def read_template(given: str | os.PathLike[str]) -> str:
    """Return a template's source. `given` is that source, or the path of a file that holds it."""
    if isinstance(given, str) and _JINJA.search(given):
        return given
    path = Path(given).expanduser()
    source = "".join(map(Decoder(path), blocks(path)))
    if "messages" not in source or not _JINJA.search(source) or source.lstrip("{ \r\n").startswith('"'):
        raise InputError(f"{given} is not a chat template. Give a Jinja file, such as a model's chat_template.jinja.")
    return source
