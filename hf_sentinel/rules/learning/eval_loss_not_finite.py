"""The evaluation loss is NaN or infinite, so early stopping and `load_best_model_at_end` cannot work.

One bad batch is enough. The finding lists the rows of the first such batch.

Fix: give each evaluation batch a label that is not -100, or evaluate in bf16 or float32.
"""

from hf_sentinel.rules.kit import Advice, Rule, Setting, Words, counted


class EvalLossNotFinite(Rule):
    explained_by = ("no-supervised-token", "non-finite-value")

    def advice(self, bad: int, *, unlabelled: bool, in_fp16: bool) -> Advice:
        problem = "the evaluation loss is not finite" + (f", because of {counted(bad, 'batch')}" if bad else "")
        if unlabelled:
            fix = Words("drop the rows whose labels are all -100, or raise the length limit or the evaluation's batch")
            return Advice(f"{problem}; every label in the first is -100, so its mean is 0/0", fix)
        if in_fp16:
            return Advice(
                f"{problem}, most likely since fp16 overflows", Setting("fp16", False, also=Setting("bf16", True))
            )
        return Advice(problem, Words("look at those rows with hf-sentinel show"))
