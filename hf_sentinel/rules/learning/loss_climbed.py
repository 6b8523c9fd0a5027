"""The loss has risen far above its best level and stays there, or is far higher after a resume than before.

Usually the learning rate is too high. No row is blamed for such a trend, and the spikes within it are not reported.

Fix: the finding names the likeliest cause, and the last good checkpoint.
"""

from hf_sentinel.rules.kit import Advice, Rule, Words
from hf_sentinel.rules.learning import Circumstances, likeliest_cause


class LossClimbed(Rule):
    def advice(self, best: float, good_until: int, now: float, checkpoint: str | None, run: Circumstances) -> Advice:
        cause = likeliest_cause(run)
        course = f"after step {good_until:,}, from {best:.3g}" if good_until else f"from its first {best:.3g}"
        kept = f"The last good checkpoint is {checkpoint}" if checkpoint else "No checkpoint from before that is left"
        problem = f"the loss climbed {course} to {now:.3g}, and has stayed there. Likeliest cause: {cause.text}"
        return Advice(f"{problem}. {kept}" if good_until else problem, cause.fix)

    def after_resume(self, before: float, now: float) -> Advice:
        return Advice(
            f"the loss is {now:.3g} after the resume, and was {before:.3g} before the checkpoint. Either the trained "
            "weights were not all restored, or the data is not the same",
            Words("build the model exactly as the first run did, and look for missing keys in the log of the resume"),
        )
