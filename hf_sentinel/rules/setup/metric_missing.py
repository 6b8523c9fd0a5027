"""`metric_for_best_model` names a metric that the evaluation will not give.

Trainer raises `KeyError` after the first evaluation. With several evaluation splits, the name must include the split's.
It is a warning if your `compute_metrics` might return other names on real predictions.

Fix: name one of the metrics that the finding lists.
"""

import difflib
from collections.abc import Sequence

from hf_sentinel.rules.kit import Advice, Rule, Setting, Words, listed, quoted


class MetricMissing(Rule):
    """Words the finding that `preflighting.trials.evaluation` makes.

    With `load_best_model_at_end` the metric is the loss unless another is named. Nothing is checked if a callback or a
    method of the user's could add the metric.
    """

    severity = "error"

    def is_among(self, wanted: str, names: Sequence[str]) -> bool:
        """Tell whether the metric is one of `names`, or a timing that Trainer adds to them."""
        return wanted in names or wanted.endswith(("_runtime", "_per_second", "_time"))

    def consequence(self, wanted: str) -> str:
        """Say what follows for a run whose evaluation gives no metric at all."""
        return f'metric_for_best_model needs "{wanted}", so the run will fail after that'

    def explain(self, wanted: str, names: Sequence[str], certain: bool) -> Advice:
        problem = f"metric_for_best_model is {quoted(wanted)}, and the evaluation gives only {listed(names)}"
        close = difflib.get_close_matches(wanted, names, n=1, cutoff=0.7)
        words = Words(
            f"have compute_metrics return {quoted(wanted.removeprefix('eval_'))}, or name a metric that exists"
        )
        fix = Setting("metric_for_best_model", close[0]) if close else words
        return Advice(f"{problem}, so the run will fail after the first one", fix, certain=certain)
