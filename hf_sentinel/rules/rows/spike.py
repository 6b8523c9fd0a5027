"""The loss or the gradient norm of a step is far above the run's recent values.

Training goes on, and the finding lists the step's rows as suspects. `on_spike="skip"` drops such updates.

Fix: run `hf-sentinel diagnose OUTPUT_DIR`, and mend or drop the rows that it names.
"""

from hf_sentinel.rules.kit import Rule


class Spike(Rule):
    """Names the finding that `monitor.spikes` makes while training."""
