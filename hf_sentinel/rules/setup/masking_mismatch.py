"""The collator's `mlm` setting does not suit the model.

With `mlm=True`, the default, a causal model trains on a few tokens of a damaged text. With `mlm=False`, a masked model
only learns to copy its input.

Fix: in `DataCollatorForLanguageModeling`, set `mlm=False` for a causal model and `mlm=True` for a masked one.
"""

from hf_sentinel.rules.kit import IGNORED, Advice, Contract, DatasetEdit, Setup, SetupRule, Steps
from hf_sentinel.rules.remedies import collator_for


class MaskingMismatch(SetupRule):
    def inspect(self, setup: Setup, contract: Contract) -> Advice | None:
        samples = [(stored, batch) for stored, batch in setup.samples if batch.has("labels", "input_ids", depth=1)]
        are_stored = any(stored.has("labels") for stored, _ in samples)
        if contract.own_code or not samples or (are_stored and contract.task != "masked-lm"):
            return None
        targets = copied = masked = 0
        for labels, ids in (batch.lined_up("labels", "input_ids") for _, batch in samples):
            is_target = ~labels.equals(IGNORED)
            targets += int(is_target.sum())
            copied += int((labels.values == ids.values).sum())
            masked += 0 if contract.tokens.mask is None else int((is_target & ids.equals(contract.tokens.mask)).sum())
        fix = collator_for(contract.task, has_labels=False)
        tokens = sum(len(batch["labels"].values) for _, batch in samples)
        if contract.task == "causal-lm" and 2 * min(masked, targets - copied) > targets:
            return Advice("the collator masks tokens at random (mlm=True), and this model predicts the next token", fix)
        if contract.task == "masked-lm" and copied == targets > max(tokens / 4, 16):
            cause = "the collator masks no token (mlm=False)"
            if are_stored:
                cause = "the labels are copies of the input, and the collator masks no token"
                fix = Steps([DatasetEdit('dataset.remove_columns("labels")', columns=["labels"]), fix])
            return Advice(f"{cause}, so this model learns to copy its input", fix)
        return None
