"""Under fp16, so many steps have overflowed that the loss scale has fallen to almost zero.

The model then hardly learns. The run is stopped if its last ten steps all overflowed, and is otherwise warned.

Fix: train in bf16, or in float32 on a GPU that has no bf16.
"""

from hf_sentinel.messages import counted
from hf_sentinel.rules.kit import Advice, Rule, Setting

SMALLEST_SCALE = 2.0**-14


class LossScaleCollapsed(Rule):
    """Words the finding that `monitor.outcome.updates` makes.

    A scaler skips a step that overflows and halves its scale, which is routine in the first steps. Once the scale is
    below the smallest normal fp16 number, gradients are lost in rounding, and it needs thousands of sound steps to
    double.
    """

    severity = "error"

    def of_steps(self, overflows: int, applied: int, bad_losses: int, scale: float) -> Advice:
        effect = f"only {counted(applied, 'update')} could be applied" if applied else "no update was applied"
        what = "the loss itself was not finite" if 2 * bad_losses > overflows else "the gradients overflowed"
        return Advice(
            f"in {counted(overflows, 'step')} {what} under fp16, so {effect}, and the loss scale fell to {scale:.2g}",
            Setting("fp16", False, also=Setting("bf16", True), note="or both False, if the GPU has no bf16"),
        )
