"""A conversation has no turn of the assistant.

The row teaches no answer. Under `assistant_only_loss`, SFTTrainer raises on it.

Fix: add the answer, or drop the rows.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, every_turn
from hf_sentinel.rules.kit import Advice, Contract, KeepRows, Seen, counted


class NoAssistantTurn(ChatRule):
    explained_by = ("unknown-role",)

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        turns = chat.turns[column]
        if column not in encoder.format.answers or any(turn.role in ("assistant", "model") for turn in turns):
            return None
        return ChatFault(None, f"{counted(len(turns), 'turn')}, and none is the assistant's")

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        others = every_turn(
            seen,
            '{role} not in ("assistant", "gpt")' if seen.format and seen.format.sharegpt else '{role} != "assistant"',
        )
        return Advice("no turn of the assistant", KeepRows(f"not {others}", columns=[seen.stored]))
