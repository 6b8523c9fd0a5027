"""Turns rows into the token ids and loss masks that TRL's trainers build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hf_sentinel.data.chat.formats import Format, with_lists
from hf_sentinel.data.chat.template import ChatTemplate, Fate, Rendered, outline_of
from hf_sentinel.data.chat.turns import Turn, WrongKind, template_arguments, turns_of
from hf_sentinel.data.columns import RowFields
from hf_sentinel.data.vocabulary import TooMuchText, Vocabulary
from hf_sentinel.messages import one_line

MAX_TURNS = 4096
"""The time to find what a template does with each turn grows with the square of their number."""
_OTHER_WORDS = "\ue000"


class TemplateRefusal(NamedTuple):
    """Describes the exception that the chat template raised on a row."""

    column: str
    turn: Turn | None
    error: str


class Side(NamedTuple):
    """Holds one sequence that the model sees. A preference pair has two."""

    column: str
    turns: Sequence[Turn]
    prompt_turns: int
    """This many turns come before the loss begins."""
    rendered: Rendered
    ids: list[int]
    prompt_length: int
    """This many tokens come before the loss begins."""
    fates: Sequence[Fate]
    """The template does this with each turn."""


@dataclass(frozen=True)
class Chat:
    """Holds one encoded row. It has no sides if a column is null, it is unreadable, or the template refused it."""

    turns: Mapping[str, Sequence[Turn]] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The template gets these arguments beside the turns."""
    sides: Sequence[Side] = ()
    refusal: TemplateRefusal | None = None
    unreadable: str | None = None


class _Draft(NamedTuple):
    """Holds a row before it is tokenized."""

    chat: Chat
    prompt_turns: int = 0
    prompt: str | None = None
    sides: Sequence[tuple[str, list[Turn], Rendered]] = ()

    @property
    def texts(self) -> list[str]:
        """Return the text of each side, and then that of the prompt if the loss leaves it out."""
        return [rendered.text for *_, rendered in self.sides] + ([] if self.prompt is None else [self.prompt])


class ChatEncoder:
    def __init__(self, form: Format, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self.format, self.vocabulary, self.template = form, vocabulary, template
        self._adds_special_tokens = not (form.conversational and template.is_real)

    def encode(self, records: Sequence[RowFields]) -> list[Chat]:
        for row, record in enumerate(records):
            if any(
                isinstance(turns := record.get(name), list) and len(turns) > MAX_TURNS for name in self.format.columns
            ):
                raise TooMuchText(row, f"has more than {MAX_TURNS:,} turns")
        drafts = [self._draft(with_lists(record)) for record in records]
        ids = self.vocabulary.encoded([draft.texts for draft in drafts], self._adds_special_tokens)
        return list(map(self._finished, drafts, ids))

    def _finished(self, draft: _Draft, ids: list[list[int]]) -> Chat:
        if not draft.sides:
            return draft.chat
        # Tokens may merge across the end of the prompt, and then the loss begins earlier.
        start = _shared(*ids) if draft.prompt is not None or not self.format.answers else 0
        sides = [
            Side(column, turns, draft.prompt_turns, rendered, whole, start, self._fates(turns, draft.chat.arguments))
            for (column, turns, rendered), whole in zip(draft.sides, ids)
        ]
        return Chat(draft.chat.turns, draft.chat.arguments, sides)

    def offsets(self, side: Side) -> list[tuple[int, int]]:
        """Return the span of each token in the rendered text."""
        return self.vocabulary.offsets(side.rendered.text, self._adds_special_tokens)

    def loss(self, chat: Chat, side: Side, index: int, limit: int | None) -> Literal["wholly", "partly", ""]:
        """Tell how much of a turn, with the token that ends it, is lost in a cut to `limit` tokens."""
        if not limit or len(side.ids) <= limit:
            return ""
        cut, (start, end) = max(end for _, end in self.offsets(side)[:limit]), self._place(chat, side, index)
        return "" if end <= cut else "wholly" if cut <= start else "partly"

    def _place(self, chat: Chat, side: Side, index: int) -> tuple[int, int]:
        """Return the span of a turn in the rendered text, which is the part that changes when the turn's words do."""
        text, turns = side.rendered.text, side.turns
        if not self.format.conversational:
            if index == len(turns) - 1:
                return self.offsets(side)[min(side.prompt_length, len(side.ids) - 1)][0], len(text)
            return 0, len(turns[0].text)
        content = [{"type": "text", "text": _OTHER_WORDS}]
        parts = isinstance(turns[index].message.get("content"), list)
        other = turns[index]._replace(
            message={"role": turns[index].role, "content": content if parts else _OTHER_WORDS}
        )
        try:
            changed = self._render([*turns[:index], other, *turns[index + 1 :]], chat.arguments).text
        except Exception:
            changed = text
        if changed == text:
            return 0, 0
        start = _shared(text, changed)
        end = max(start, len(text) - _shared(text[::-1], changed[::-1]))
        closing = self.template.control_tokens.search(text, end)
        return start, closing.end() if closing else end

    def _fates(self, turns: Sequence[Turn], arguments: Mapping[str, Any]) -> Sequence[Fate]:
        if not (self.format.conversational and self.template.is_real):
            return ["kept" for _ in turns]
        return self.template.fates(tuple([outline_of(turn.message) for turn in turns]), bool(arguments["tools"]))

    def _draft(self, record: RowFields) -> _Draft:
        form = self.format
        if any(record.get(column) is None for column in form.columns):
            return _Draft(Chat())
        try:
            turns = turns_of(record, form)
            arguments = template_arguments(record, form) if form.conversational else {}
        except WrongKind as error:
            return _Draft(Chat(unreadable=str(error)))
        prompt = [turn for column, some in turns.items() if column not in form.answers for turn in some]
        wholes = {column: prompt + turns[column] for column in form.answers} or {str(form.prompt): prompt}
        if not form.conversational:
            return self._plain(Chat(turns), wholes)
        count = self._prompt_turns(len(prompt), list(wholes.values()))
        column, spoken = next(iter(wholes.items()))
        try:
            sides = []
            for column, spoken in wholes.items():
                sides.append((column, spoken, self._render(spoken, arguments, prompt=not form.answers)))
            column, spoken = form.prompt or column, spoken[:count]
            asks = form.answers and (count or form.prompt)
            asked = self._render(spoken, arguments, prompt=True).text if asks else None
        except Exception as error:  # A template may raise anything.
            turn = self._first_refused(spoken, arguments, error)
            return _Draft(Chat(turns, refusal=TemplateRefusal(turn.column if turn else column, turn, one_line(error))))
        return _Draft(Chat(turns, arguments), count, asked, sides)

    def _prompt_turns(self, given: int, wholes: list[list[Turn]]) -> int:
        form = self.format
        if form.prompt:
            return given
        if form.kind == "preference":
            return _parting(*([turn.message for turn in whole] for whole in wholes))
        return max(len(wholes[0]) - 1, 0) if form.label else 0

    def _plain(self, chat: Chat, wholes: Mapping[str, list[Turn]]) -> _Draft:
        form, end = self.format, self.vocabulary.chat.special_tokens.get("eos_token", "")
        texts = ["".join(turn.text for turn in turns) for turns in wholes.values()]
        prompt = chat.turns[form.prompt][0].text if form.prompt and form.answers else None
        if form.kind == "preference" and prompt is None:
            prompt = texts[0][: _parting(*texts)].removesuffix(" ")
        sides = [
            (column, turns, Rendered(text + end if form.answers and not turns[-1].text.endswith(end) else text))
            for (column, turns), text in zip(wholes.items(), texts)
        ]
        return _Draft(chat, int(bool(form.prompt)), prompt, sides)

    def _render(self, turns: Sequence[Turn], arguments: Mapping[str, Any], *, prompt: bool = False) -> Rendered:
        return self.template.render([turn.message for turn in turns], arguments, prompt=prompt)

    def _first_refused(self, turns: Sequence[Turn], arguments: Mapping[str, Any], error: Exception) -> Turn | None:
        """Return the turn at which the conversation begins to fail in this way."""
        for count, turn in enumerate(turns, 1):
            try:
                self._render(turns[:count], arguments)
            except Exception as other:
                if str(other) == str(error):
                    return turn
        return None


def _shared(*sequences: Sequence[object]) -> int:
    """Return the length of the beginning that all the sequences have in common."""
    differing = (index for index, items in enumerate(zip(*sequences)) if items.count(items[0]) < len(items))
    return next(differing, min(map(len, sequences)))


def _parting(chosen: Sequence[object], rejected: Sequence[object]) -> int:
    """Return where the prompt of a pair ends when it is not given. Each side keeps at least its last item."""
    return max(min(_shared(chosen, rejected), len(chosen) - 1, len(rejected) - 1), 0)


class Chats(NamedTuple):
    """Holds the encoded rows of a piece, and their encoder."""

    rows: Sequence[Chat]
    encoder: ChatEncoder
