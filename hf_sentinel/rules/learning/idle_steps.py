"""Steps change nothing, or leave most of the trainable weights unchanged.

Either the gradients are zero, or they do not reach most of the weights, or many steps have no labels, or the
optimizer's updates do not move the weights.

Fix: the finding names the likeliest cause.
"""

from hf_sentinel.rules.kit import Advice, Contract, Rule, Setting, Words
from hf_sentinel.rules.learning import Circumstances, rounded_away, without_gradients
from hf_sentinel.rules.weights.nothing_trainable import NEW_OPTIMIZER


class IdleSteps(Rule):
    def unreached(self, run: Circumstances) -> Advice:
        return Advice(*without_gradients(run))

    def unmoved(self, steps: int, run: Circumstances) -> Advice:
        problem = f"a sample of the trainable weights is unchanged after {steps:,} updates"
        if run.half_precision:
            cause, fix = rounded_away(run)
        elif not run.holds_the_weights:
            cause = "the optimizer holds other tensors than the model's, as when the model is replaced after it"
            fix = NEW_OPTIMIZER
        elif run.rate < run.usual_rate:
            cause, fix = f"the learning rate of {run.rate:.3g} is too low", Setting("learning_rate", run.usual_rate)
        else:
            cause, fix = "the optimizer does not apply them", Words("try Trainer's own optimizer")
        return Advice(f"{problem}. Likeliest cause: {cause}", fix)

    def without_gradients(self, steps: int, compares_completions: bool, run: Circumstances) -> Advice:
        problem = f"the gradient of each of the first {steps} steps was zero"
        if compares_completions:
            fix = Words("give a reward that the model can already earn in part, or make the prompts easier")
            return Advice(f"{problem}, as it is when all completions of a prompt get the same reward", fix)
        if run.zeroed:
            return Advice(f"{problem}. Likeliest cause: {run.zeroed[0]} is 0", run.zeroed[1])
        return Advice(
            problem, Words("see that the loss depends on the weights that train, and is not cut off by a clamp")
        )

    def without_labels(self, idle: int, steps: int, contract: Contract) -> Advice:
        problem = f"{idle} of the first {steps:,} steps had no label to learn from"
        if contract.task == "masked-lm":
            return Advice(f"{problem}, as nothing in them was masked", Words("raise the batch size or mlm_probability"))
        return Advice(problem, Words("see that the collator, or a cut, leaves each row a label that is not -100"))
