"""The collator replaces the labels that you prepared.

`DataCollatorForLanguageModeling` copies the input ids over them. A classifier then fails, an encoder-decoder learns to
copy its input, and a causal model trains on the prompts that you masked.

Fix: use a collator that keeps the labels, such as `DataCollatorWithPadding` or `DataCollatorForSeq2Seq`.
"""

import numpy as np

from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Setup, SetupRule, tasks, use_collator
from hf_sentinel.rules.remedies import collator_for

_CLASSIFY = (*tasks.PREDICT_CLASSES, "regression", "multi-label-classification")


class LabelsOverwritten(SetupRule):
    severity = "error"

    def inspect(self, setup: Setup, contract: Contract) -> Advice | None:
        if contract.task in ("causal-lm", "image-text-to-text"):
            return self._lost_masks(setup)
        classifies = contract.task in _CLASSIFY and not contract.own_code
        copies = [_makes_copies(stored, batch) for stored, batch in setup.samples if classifies or stored.has("labels")]
        if not (classifies or contract.task == "seq2seq") or not any(copies) or False in copies:
            return None
        effect = f"{contract.model} takes classes" if classifies else "the model learns to copy its input"
        problem = (
            f"the collator overwrites the labels with the input's token ids, as for a language model, and {effect}"
        )
        return Advice(problem, collator_for(contract.task, has_labels=True), certain=classifies)

    def _lost_masks(self, setup: Setup) -> Advice | None:
        changed = total = 0
        for stored, batch in setup.samples:
            if not (stored.has("labels", depth=1) and batch.has("labels", depth=1)) or len(stored["labels"]) != len(
                batch["labels"]
            ):
                continue
            before, after = (chunk["labels"].count(~chunk["labels"].equals(IGNORED)) for chunk in (stored, batch))
            changed += int((after > before)[before < stored["labels"].sizes].sum())
            total += len(before)
        if not changed:
            return None
        problem = (
            f"the collator trains on tokens that the labels ignore, in {changed / total:.0%} of {total} sampled rows"
        )
        return Advice(problem, use_collator("DataCollatorForSeq2Seq"), certain=False)


def _makes_copies(stored: Chunk, batch: Chunk) -> bool | None:
    """Tell whether the batch's labels are token ids of the input, unlike the stored ones. None if it has no target."""
    if not (
        batch.has("labels", "input_ids", depth=1) and batch["labels"].values.size == batch["input_ids"].values.size
    ):
        return False
    if not (targets := batch["labels"].values != IGNORED).any():
        return None
    labels = batch["labels"].values[targets]
    # Masking has replaced these ids in the batch, so they are found only in the stored rows.
    inputs = (stored if stored.has("input_ids") else batch)["input_ids"].values
    are_the_stored = stored is not batch and stored.has("labels") and np.isin(labels, stored["labels"].values).all()
    are_copies = (labels == batch["input_ids"].values[targets]).all() or (
        stored.has("labels") and stored is not batch and np.isin(labels, inputs).all()
    )
    return bool(are_copies and not are_the_stored)
