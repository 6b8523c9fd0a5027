"""A turn has a role that the chat template does not know, such as ShareGPT's `human` or `gpt`.

The template drops the turn, or writes a header that inference never uses.

Fix: rename the roles to `system`, `user`, `assistant` and `tool`, in lower case.
"""

import json

from hf_sentinel.data.chat.template import ROLES
from hf_sentinel.data.chat.turns import SHAREGPT_ROLES
from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule, every_turn
from hf_sentinel.rules.kit import Advice, Contract, KeepRows, MapColumn, Remark, Seen, cell, quoted

_OTHER_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}


class UnknownRole(ChatRule):
    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        for turn in chat.turns[column]:
            if not encoder.template.knows(turn.role):
                detail = "it has no role" if turn.role is None else Remark.quoting("the role {}", turn.role)
                return ChatFault(turn, detail, "renamed" if _meant(str(turn.role)) in ROLES else "unknown")
        return None

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        assert seen.format
        problem, shape = "a role that the chat template does not know", seen.format.shapes[seen.stored]
        if seen.variant == "unknown" or shape == "sharegpt turn":
            known = [*ROLES, *(SHAREGPT_ROLES if seen.format.sharegpt and seen.format.renames_roles else ())]
            return Advice(
                problem, KeepRows(every_turn(seen, f"{{role}} in {json.dumps(known)}"), columns=[seen.stored])
            )
        key = '"role"' if shape == "turns" else '"from"'
        renamed = f"{{**turn, {key}: names.get(role := str(turn[{key}]).strip().lower(), role)}}"
        turns, names = f"[{renamed} for turn in {cell(seen.stored)}]", f"names = {quoted(_OTHER_NAMES)}\n"
        return Advice(problem, MapColumn(seen.stored, turns, preamble=names))


def _meant(role: str) -> str:
    return _OTHER_NAMES.get(role.strip().lower(), role.strip().lower())
