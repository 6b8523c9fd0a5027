"""Cutting a row to the length limit takes away some or all of its last answer.

An answer without its end teaches the model not to stop. A row that loses its whole answer teaches nothing, and TRL may
silently drop it.

Fix: raise `max_length` in the trainer's config, or drop the rows.
"""

from collections.abc import Iterable, Mapping

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, EndingRule, UnendedRows, length_limit
from hf_sentinel.rules.kit import Advice, Contract, Hit, RowRule, Seen, raise_the_length

_UNENDED = "unended"
"""This variant marks shorter rows without an end token. If most are so, the lack of one does not show a cut."""


class AnswerTruncated(EndingRule):
    """Where a framework has tokenized the rows, a cut answer has its last label at the limit, and no end token."""

    needs_turns = False
    explained_by = ("identical-pair",)

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        limit = length_limit(contract)
        side = next((side for side in chat.sides if side.column == column), None)
        if not (limit and side and len(side.ids) > limit) or encoder.format.kind in ("text", "prompt-only"):
            return None
        answers = [index for index, turn in enumerate(side.turns) if turn.role in ("assistant", None)]
        if not answers or not (loss := encoder.loss(chat, side, answers[-1], limit)):
            return None
        return ChatFault(
            side.turns[answers[-1]], f"it is {loss} cut off ({len(side.ids):,} tokens, limit {limit:,})", loss
        )

    def ending_hits(self, endings: UnendedRows) -> Iterable[Hit]:
        rows, positions, is_full, _ = endings
        return [Hit(rows[is_full], positions[is_full], variant="partly"), Hit(rows[~is_full], variant=_UNENDED)]

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        is_telling = counts.get(_UNENDED, 0) <= max(rows - sum(counts.values()), 0)
        return counts.keys() - {_UNENDED} if is_telling else ()

    def explains(self, found: Hit, other: RowRule) -> bool:
        return found.variant != _UNENDED and super().explains(found, other)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        limit = length_limit(contract) if seen.format else contract.cut_length
        problem = f"an answer that is {seen.variant} lost to truncation"
        return Advice(problem, raise_the_length(contract), f"{limit:,} tokens")
