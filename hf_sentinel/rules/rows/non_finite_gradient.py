"""The gradients of a step are NaN or infinite.

The update would ruin the weights, so the run stops before it, saves a checkpoint and looks for the cause. An overflow
that fp16's scaler or DeepSpeed skips does not stop the run.

Fix: follow the verdict in the report.
"""

from hf_sentinel.rules.kit import Rule


class NonFiniteGradient(Rule):
    """Names the finding that `monitor.gradients` makes while training.

    A NaN loss with sound gradients never stops a run. An update that DeepSpeed skips by itself gets one warning.
    """

    severity = "error"
