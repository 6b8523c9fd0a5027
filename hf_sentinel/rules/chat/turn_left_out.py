"""The chat template silently leaves out a turn or a tool call, or prints its content as a Python list.

Templates skip what they were not written for, such as a tool's result, so the model trains on an incomplete
conversation.

Fix: choose a template that renders these turns, or store them in a form that this one takes.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, every_turn
from hf_sentinel.rules.kit import Advice, Contract, Fix, KeepRows, MapColumn, Remark, Seen, Words, cell


class TurnLeftOut(ChatRule):
    """Reasoning that a template strips from earlier answers is not reported."""

    explained_by = ("unknown-role", "empty-turn")

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        for side in chat.sides:
            for turn, fate in zip(side.turns, side.fates):
                if fate in ("dropped", "call dropped", "printed") and turn.column == column and not turn.is_empty:
                    if fate == "call dropped":
                        return ChatFault(turn, "its tool call is not rendered", "turn")
                    content = turn.message.get("content")
                    variant = "turn" if isinstance(content, str) else "parts" if isinstance(content, list) else "value"
                    what = "is printed as a Python list" if fate == "printed" else "is not rendered"
                    return ChatFault(turn, Remark.quoting("the {} turn ", turn.role).between("", what), variant)
        return None

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.variant == "turn":
            fix: Fix = Words("set tokenizer.chat_template to one that renders these turns; try it with --chat-template")
            return Advice("a turn that the chat template leaves out", fix)
        if seen.variant == "value":  # No map mends these: `datasets` reads "4" in such a column as a number again.
            fix = KeepRows(every_turn(seen, "not isinstance({content}, (int, float, dict))"), columns=[seen.stored])
            return Advice("content that is no string, which the chat template does not read", fix)
        text = '"".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in turn["content"])'
        turn = f'{{**turn, "content": {text}}} if isinstance(turn.get("content"), list) else turn'
        fix = MapColumn(seen.stored, f"[{turn} for turn in {cell(seen.stored)}]")
        return Advice("content given as parts, which the chat template does not read", fix)
