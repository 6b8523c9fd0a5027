"""All or nearly all rows have no label that counts toward the loss, so the run cannot learn.

Usually the collator looks for an answer marker that the rows lack, or truncation cuts off every answer. It is an error
only if every training row was read, and none has such a label.

Fix: the finding names the cause and the change to make.
"""

from hf_sentinel.replay.experiments import first_cure
from hf_sentinel.rules.kit import Advice, Contract, Rule, Words
from hf_sentinel.rules.lost_targets import TargetExperiments, TargetsLost
from hf_sentinel.rules.pipeline import Pipeline


class NoTargets(Rule):
    """Finds the cause by changing one thing at a time. `preflighting.pipeline.targets` judges the collated labels.

    The experiments change the stored labels, each marker, list of ids or length that the collator holds, and the
    collator itself.
    """

    severity = "error"

    def cause(self, pipeline: Pipeline, contract: Contract) -> TargetsLost:
        causes = TargetExperiments(pipeline, contract)
        for experiments in (causes.stored, causes.markers, causes.cuts, causes.guessed_markers, causes.collator):
            if found := first_cure(experiments(), pipeline.runner(causes.have_targets)):
                return found
        return TargetsLost(causes.untried())

    def without_rows(
        self, split: str, given: int, has_labels: bool, setting: str | None, cut_length: int | None
    ) -> Advice:
        """Word a split that is empty. The user gave so many rows for it, and the trainer has dropped them."""
        if not given:
            fix = Words("see which filter or selection has dropped every row, such as one on labels that are all -100")
            return Advice(f'"{split}" has no rows, so the run cannot learn', fix)
        problem = f'the trainer has dropped all {given:,} rows of "{split}", so the run cannot learn'
        fix = Words(f"raise {setting or 'max_length'}, or shorten the prompts")
        if has_labels:
            fix = Words(f"mend the step that makes the labels if they are all -100; otherwise {fix.text}")
        cut = f"{setting} = {cut_length}" if cut_length else "the length limit"
        return Advice(f"{problem}: none has a target within {cut}", fix)
