"""A replay proved that this row makes the step fail, for a reason that no other rule covers.

The report's verdict gives the evidence.

Fix: look at the row with `hf-sentinel show OUTPUT_DIR`, then mend or drop it.
"""

from hf_sentinel.rules.kit import Rule


class StepFails(Rule):
    """Names the finding that `diagnosis` makes."""

    severity = "error"
