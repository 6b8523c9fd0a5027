"""A turn's content is null, missing or empty.

A null is an error, because the chat template raises on it, or writes nothing or the word `None` in its place. An empty
question or answer is a warning.

Fix: fill in the content, or drop the rows.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, every_turn
from hf_sentinel.rules.kit import Advice, Contract, KeepRows, Seen, quoted

_OPTIONAL = ("system", "developer", "tool")


class EmptyTurn(ChatRule):
    """A tool call, reasoning or an image needs no text, and a system turn or a tool's result may be empty."""

    severity = "error"
    needs_turns = False

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        empty = [turn for turn in chat.turns[column] if turn.is_empty]
        refused = chat.refusal and chat.refusal.turn
        for turn in empty:
            if "content" not in turn.message and (turn.role not in _OPTIONAL or turn is refused):
                return ChatFault(turn, "the content is null", "null")
        if column == encoder.format.prompt and encoder.format.answers and not encoder.format.conversational:
            return None  # A completion may stand alone.
        first = next((turn for turn in empty if turn.role not in _OPTIONAL), None)
        return first and ChatFault(first, "the content is empty", "empty", certain=False)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        assert seen.format
        turns = seen.format.shapes.get(seen.stored) == "turns"
        others = ' or {turn}.get("tool_calls") or {turn}.get("reasoning_content")' if turns else ""
        if seen.variant == "null":
            return Advice(
                "a turn whose content is null",
                KeepRows(every_turn(seen, "{content} is not None" + others), columns=[seen.stored]),
            )
        others += f" or {{role}} in {_OPTIONAL}" if seen.format.conversational and not seen.format.alpaca else ""
        problem = "a turn with nothing in it" if seen.format.conversational else f"nothing in {quoted(seen.stored)}"
        return Advice(
            problem, KeepRows(every_turn(seen, 'str({content} or "").strip()' + others), columns=[seen.stored])
        )
