"""The chat template raises on a conversation, so the trainer cannot be built.

Many templates require user and assistant to take turns, or refuse a system turn.

Fix: mend or drop the rows. If most rows fail, choose another template.
"""

from hf_sentinel.rules.chat import Chat, ChatEncoder, ChatFault, ChatRule
from hf_sentinel.rules.kit import MEND_OR_DROP, Advice, Contract, DatasetEdit, Seen, cell


class TemplateFails(ChatRule):
    """The turn that is named is the first at which the conversation fails in this way."""

    severity = "error"
    explains_all = True
    explained_by = ("empty-turn", "unknown-role")

    def fault(self, column: str, chat: Chat, encoder: ChatEncoder, contract: Contract) -> ChatFault | None:
        refusal = chat.refusal
        return ChatFault(refusal.turn, refusal.error) if refusal and refusal.column == column else None

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        form, problem = seen.format, "a conversation on which the chat template raises"
        if not form or form.alpaca or form.sharegpt:  # These are converted before any template sees them.
            return Advice(problem, MEND_OR_DROP)
        prompt = [cell(form.prompt)] if form.prompt else []
        wholes = [" + ".join([*prompt, cell(answer)]) for answer in form.answers]
        renders = f"""def renders(row):
    try:
        return all(tokenizer.apply_chat_template(turns, tokenize=False) for turns in [{", ".join(prompt + wholes)}])
    except Exception:
        return False
"""
        return Advice(problem, DatasetEdit("dataset.filter(renders)", columns=form.columns, preamble=renders))
