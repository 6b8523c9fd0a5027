"""Lays out the turns and the tokens of a conversation."""

from collections.abc import Iterator

from hf_sentinel.data.chat.encoding import Chat, ChatEncoder, Side
from hf_sentinel.data.chat.turns import Turn
from hf_sentinel.data.columns import IGNORED
from hf_sentinel.report.tokens import TurnView

_REMARKS = {"dropped": "left out by the template", "call dropped": "its tool call is left out by the template"}


def turn_views(chat: Chat, encoder: ChatEncoder, limit: int | None) -> list[TurnView]:
    if not chat.sides:
        return [_view(turn, False, "the row fails") for turns in chat.turns.values() for turn in turns]
    return [view for side in chat.sides for view in _of_side(chat, side, encoder, limit)]


def _of_side(chat: Chat, side: Side, encoder: ChatEncoder, limit: int | None) -> Iterator[TurnView]:
    first = 0 if side is chat.sides[0] else side.prompt_turns  # The sides of a pair share their prompt.
    for index, (turn, fate) in list(enumerate(zip(side.turns, side.fates)))[first:]:
        loss = encoder.loss(chat, side, index, limit)
        trained = bool(encoder.format.answers) and index >= side.prompt_turns and fate != "dropped" and loss != "wholly"
        yield _view(turn, trained, _REMARKS.get(fate) or (loss and f"{loss} cut off"))


def _view(turn: Turn, trained: bool, remark: str) -> TurnView:
    place = turn.column if turn.number is None else f"{turn.column}[{turn.number}]"
    lines = [turn.text] if turn.text else []
    lines += [f"{key}: {value}" for key, value in turn.message.items() if key not in ("role", "content")]
    if isinstance(content := turn.message.get("content"), list):
        lines += [
            f"({part['type']})" for part in content if isinstance(part, dict) and part.get("type", "text") != "text"
        ]
    text = "\n".join(lines) if lines or content is not None else "(null)"
    role = None if turn.role is None else str(turn.role)
    return TurnView(place=place, role=role, text=text, trained=trained, remark=remark)


def token_columns(side: Side, encoder: ChatEncoder) -> dict[str, list[int]]:
    """Return the ids and labels, and what `assistant_only_loss` would keep where the template says so."""
    labels = [IGNORED] * side.prompt_length + side.ids[side.prompt_length :]
    columns = {"input_ids": side.ids, "labels": labels}
    if spans := side.rendered.generated:
        columns["assistant_masks"] = [
            int(any(start < last and first < stop for start, stop in spans)) for first, last in encoder.offsets(side)
        ]
    return columns
