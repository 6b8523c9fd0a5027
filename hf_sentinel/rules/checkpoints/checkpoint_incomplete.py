"""The checkpoint to resume from has missing or half-written files.

It is an error if Trainer cannot load it. It is a warning if only the optimizer, the schedule or the random state is
missing, as under `save_only_model`. Trainer then silently starts those afresh.

Fix: resume from the last whole checkpoint.
"""

from pathlib import Path

from hf_sentinel.rules.kit import Advice, Rule, Words, resume_from


class CheckpointIncomplete(Rule):
    """Names the finding that `monitor.outcome.resuming` makes before Trainer loads a checkpoint.

    A save that was cut short leaves such a checkpoint, and Trainer still picks it as the last.
    """

    severity = "error"

    def advise(self, checkpoint: Path, flaws: str, whole: Path | None, *, loads: bool, certain: bool) -> Advice:
        effect = "the run goes on with those begun anew" if loads else "it cannot be resumed from"
        problem = f"{checkpoint} is not whole: it has {flaws}, so {effect}"
        if whole:
            fix = resume_from(whole)
            return Advice(f"{problem}. The last whole checkpoint is {whole.name}", fix, certain=certain)
        words = "save with save_only_model=False to resume exactly" if loads else "train without resume_from_checkpoint"
        return Advice(f"{problem}. No checkpoint beside it is whole", Words(words), certain=certain)
