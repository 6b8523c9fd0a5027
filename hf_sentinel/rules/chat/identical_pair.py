"""The chosen and the rejected side of a preference pair are the same, or become the same when cut.

The pair's gradient is zero, so it teaches nothing.

Fix: drop equal pairs. If they differ only beyond the length limit, raise `max_length`.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, length_limit
from hf_sentinel.rules.kit import MEND_OR_DROP, Advice, Contract, KeepRows, Seen, cell, raise_the_length


class IdenticalPair(ChatRule):
    needs_turns = False
    explained_by = ("turn-left-out",)

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        if len(chat.sides) != 2 or column != chat.sides[1].column:
            return None
        (chosen, rejected), limit = chat.sides, length_limit(contract)
        turn = rejected.turns[min(rejected.prompt_turns, len(rejected.turns) - 1)]
        if chosen.ids == rejected.ids:
            stored = [turn.message for turn in chosen.turns] == [turn.message for turn in rejected.turns]
            return ChatFault(turn, "both sides have the same tokens", "equal" if stored else "alike")
        if limit and chosen.ids[:limit] == rejected.ids[:limit]:
            return ChatFault(turn, f"the sides differ only after the first {limit:,} tokens", "cut")
        return None

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.variant == "cut":
            limit = f"{length_limit(contract):,} tokens"
            return Advice("two sides that are the same once they are cut", raise_the_length(contract), limit)
        if seen.variant == "alike":
            return Advice("two sides that are the same once they are tokenized", MEND_OR_DROP)
        assert seen.format
        fix = KeepRows(" != ".join(map(cell, seen.format.answers)), columns=seen.format.answers)
        return Advice("the same answer as chosen and as rejected", fix)
