"""The run starts from step 0, although it seems meant to resume from a checkpoint.

Either `resume_from_checkpoint` is set in `TrainingArguments`, where Trainer does not read it, or the run will overwrite
the checkpoints of an unfinished run with the same settings.

Fix: pass the checkpoint to `train()`, or choose another `output_dir`.
"""

from pathlib import Path

from hf_sentinel.rules.kit import Advice, Rule, resume_from


class ResumeStartsOver(Rule):
    """Names the finding that `monitor.outcome.resuming` makes as training begins.

    Nothing is said if the earlier run finished, had other settings or rows, or was ended by Ctrl-C or by Sentinel.
    """

    def not_passed(self, checkpoint: Path, *, overwrites: bool) -> Advice:
        problem = "resume_from_checkpoint is set in the arguments but was not passed to train(), so the run starts "
        problem += f"from step 0, and not from {checkpoint}"
        problem += ", and will write over the checkpoints in its folder" * overwrites
        return Advice(problem, resume_from(checkpoint))

    def over_unfinished(self, checkpoint: Path, step: int, steps: int) -> Advice:
        problem = "the run starts from step 0, and will write over the checkpoints of an unfinished run with the same "
        problem += f"settings, which reached step {step:,} of {steps:,}"
        return Advice(problem, resume_from(checkpoint, "or choose another output_dir"))
