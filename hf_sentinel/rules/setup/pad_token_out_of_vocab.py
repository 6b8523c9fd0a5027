"""The tokenizer's pad token is beyond the model's embedding table, so the first padded batch crashes.

It is a warning unless your collator was seen to pad with it.

Fix: call `model.resize_token_embeddings(len(tokenizer))` after adding the token.
"""

from hf_sentinel.rules.kit import RESIZE, Advice, Contract, Setup, SetupRule


class PadTokenOutOfVocab(SetupRule):
    severity = "error"

    def inspect(self, setup: Setup, contract: Contract) -> Advice | None:
        pad, valid = contract.tokens.pad, contract.ranges.get("input_ids")
        if pad is None or not valid or valid.high is None or pad < valid.high or pad in valid.allowed:
            return None
        emitted = any(batch.has("input_ids") and batch["input_ids"].equals(pad).any() for _, batch in setup.samples)
        effect = "the collator pads with it" if emitted else "any batch padded with it will crash"
        problem = f"the pad token has id {pad}, beyond the embedding table, and {effect}"
        return Advice(problem, RESIZE, f"ids {valid}; {valid.source}", certain=emitted and valid.certain)
