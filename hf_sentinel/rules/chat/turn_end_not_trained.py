"""The token that ends the assistant's turn is not trained on, so the model never learns to stop.

Either the chat template writes no end token after the answer, or that token is masked in the labels.

Fix: in the template, write the end token after each answer, inside the `{% generation %}` block. Under a framework, set
it as the end token in the config, and train on it.
"""

from collections.abc import Iterable

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, EndingRule, UnendedRows
from hf_sentinel.rules.kit import Advice, Contract, Hit, Seen, Words

_DETAILS = {"unended": "no end token follows it", "end masked": "its end token is outside the generation block"}


class TurnEndNotTrained(EndingRule):
    """A template such as GLM's needs no end token, since its answers end at the token that opens the user's turn.

    Where a framework has tokenized the rows, the fault is a special token that follows the last answer and is masked.
    """

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        for side in chat.sides if encoder.format.answers else ():
            for turn, fate in list(zip(side.turns, side.fates))[side.prompt_turns :]:
                if fate in _DETAILS and turn.column == column:
                    return ChatFault(turn, _DETAILS[fate], fate)
        return None

    def ending_hits(self, endings: UnendedRows) -> Iterable[Hit]:
        masked = endings.is_masked & ~endings.is_full
        return [Hit(endings.rows[masked], endings.positions[masked])]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if not seen.format:
            fix = Words("in the framework's settings, make the token that ends a turn the end token, and train on it")
            return Advice("an answer whose end token is masked, so the model will not learn to stop", fix)
        if seen.variant == "end masked":
            fix = Words("in the chat template, move the token that ends the turn inside the {% generation %} block")
            return Advice("an answer whose end token is masked under assistant_only_loss", fix)
        fix = Words("in the chat template, write {{ eos_token }} after each answer")
        return Advice("an answer that no end token follows, so the model will not learn to stop", fix)
