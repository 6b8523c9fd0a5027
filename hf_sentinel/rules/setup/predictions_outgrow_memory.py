"""A rehearsal shows that the predictions for a whole evaluation split will not fit in memory.

With `compute_metrics`, Trainer keeps the logits of every row until the evaluation ends.

Fix: reduce the logits with `preprocess_logits_for_metrics`, or use `batch_eval_metrics`.
"""

from hf_sentinel.rules.kit import Code, Rule

FIX = Code(
    "Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))",
    note="the metrics then get ids",
)


class PredictionsOutgrowMemory(Rule):
    """Names the finding that `rehearsal.evaluation` makes in a rehearsal."""
