"""The task's head is newly initialised and frozen, so it stays random.

An adapter is also saved without it, so the loaded model gets another random head.

Fix: unfreeze the head. With PEFT, set `task_type` or name the head in `modules_to_save`.
"""

from hf_sentinel.rules.kit import AlsoSave, Census, Code, Contract, Review, SplitRule, quoted


class NewHeadFrozen(SplitRule):
    hinders_learning = True

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        if census is not train or not (head := contract.weights.frozen_head):
            return None
        problem = f"the head {quoted(head)} is newly initialised and frozen, so it will stay random"
        if contract.weights.adapted:
            fix = AlsoSave([head])
            return Review(f"{problem}, and will not be saved with the adapter", fix)
        return Review(problem, Code(f"model.{head}.requires_grad_(True)"))
