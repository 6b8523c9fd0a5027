"""A token that begins or ends turns, such as `<|im_end|>`, is typed inside a turn's text.

The model learns to stop in mid-answer, or to speak for the user. Usually the text has already been through a chat
template.

Fix: remove the token from the text, or drop the rows.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, every_turn
from hf_sentinel.rules.kit import Advice, Contract, KeepRows, Seen, quoted


class ControlTokenInText(ChatRule):
    """The tokenizer takes the typed token for the real one. The marks of reasoning and of tool calls do not count."""

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        for turn in chat.turns[column]:
            if found := encoder.template.control_tokens.search(turn.text):
                return ChatFault(turn, f"{found[0]} at character {found.start()}", found[0], mark=found.span())
        return None

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        token = quoted(seen.variant).replace("{", "{{").replace("}", "}}")
        fix = KeepRows(every_turn(seen, f"{token} not in str({{content}})"), columns=[seen.stored])
        return Advice(f"the control token {seen.variant} typed inside the text", fix)
