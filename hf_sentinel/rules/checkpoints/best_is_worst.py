"""`greater_is_better` has the wrong direction for `metric_for_best_model`.

Unless a metric's name ends in "loss", Trainer assumes that greater is better. With an error rate, it then keeps the
worst checkpoint as the best.

Fix: set `greater_is_better`.
"""

from hf_sentinel.rules.kit import Advice, Rule, Setting, quoted

_LOWER_IS_BETTER = {"loss", "wer", "cer", "perplexity", "ppl", "mse", "rmse", "mae"}
_GREATER_IS_BETTER = {"accuracy", "acc", "f1", "precision", "recall", "auc", "bleu", "rouge1", "rouge2", "rougel"}
_INVERSES = {"neg", "negative", "minus", "inv", "inverse"}


class BestIsWorst(Rule):
    """Names the finding that `monitor.outcome.saving` makes before step 1.

    Only metrics with well-known names are judged.
    """

    def advise(self, metric: str, greater_is_better: bool) -> Advice | None:
        words = metric.lower().replace("/", "_").split("_")
        wrong = _LOWER_IS_BETTER if greater_is_better else _GREATER_IS_BETTER
        if words[-1] not in wrong or _INVERSES.intersection(words):
            return None
        problem = f"greater_is_better is {greater_is_better}, so the best checkpoint is taken to be the one with "
        problem += f"the {'highest' if greater_is_better else 'lowest'} {quoted(metric)}"
        return Advice(problem, Setting("greater_is_better", not greater_is_better))
