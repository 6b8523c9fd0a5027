"""Guarding and recording a Trainer's evaluation loop."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from transformers import EvalPrediction, Trainer

from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.monitor.loaders.tap import Tap
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.patches import Patches, argument, is_written_in, with_argument
from hf_sentinel.trainers.stock import StockTrainer

T = TypeVar("T")


class Evaluations:
    """Its methods stand around the trainer's `get_eval_dataloader` and `evaluation_loop`."""

    def __init__(
        self, attempt: Attempt, adapter: StockTrainer, datasets: Mapping[str, object], begin: Callable[[Tap], None]
    ) -> None:
        self._attempt, self._trainer, self._datasets, self._begin = attempt, adapter.trainer, datasets, begin
        self._requested: str | None = None

    def get_dataloader(self, original: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """A split is known by its dataset, since a callback may evaluate any other under the same prefix."""
        given = argument(args, kwargs, 0, "eval_dataset")
        if given is None or isinstance(given, str):
            self._requested = "eval" if given is None else f"eval_{given}"
        else:
            names = (name for name, dataset in self._datasets.items() if dataset is given and name != "train")
            self._requested = next(names, None)
        return original(*args, **kwargs)

    def _split(self, description: object, prefix: str) -> str:
        requested, self._requested = self._requested, None
        if description == "Prediction":
            return "test"
        return requested or (f"{prefix}_other" if prefix in (*self._datasets, "train") else prefix)

    def loop(self, original: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        attempt, trainer, recorder = self._attempt, self._trainer, self._attempt.recorder
        split = self._split(argument(args, kwargs, 1, "description"), str(kwargs.get("metric_key_prefix", "eval")))
        outside = recorder.step, recorder.split, recorder.batch_number, recorder.phase
        recorder.step, recorder.split = trainer.state.global_step, split
        tap = attempt.taps.on(argument(args, kwargs, 0, "dataloader"), split)

        def prediction_step(step: Callable[..., T], /, *args: object, **kwargs: object) -> T:
            def run(batch: object) -> T:
                step_args, step_kwargs = with_argument(args, kwargs, 1, "inputs", batch)
                return step(*step_args, **step_kwargs)

            notes = attempt.enter_alone(tap, inputs := argument(args, kwargs, 1, "inputs"))
            recorder.mark("evaluation")
            result = attempt.run_pass(run, inputs, notes[0] if notes else BatchNote(), tap)
            recorder.mark("between steps")
            return result

        def gather_predictions(construct: Callable[..., None], /, *args: object, **kwargs: object) -> None:
            """Trainer makes an `EvalPrediction` only to hand it to `compute_metrics`."""
            recorder.mark("metrics")
            construct(*args, **kwargs)

        self._begin(tap)
        tap.arm(0, in_order=is_written_in(Trainer.__module__, original))
        with Patches() as patches, tap:
            patches.around(trainer, "prediction_step", prediction_step)
            patches.around(EvalPrediction, "__init__", gather_predictions)
            result = original(*args, **kwargs)
            attempt.decisions.settle([], tap)
        recorder.step, recorder.split, recorder.batch_number, phase = outside  # A callback may evaluate in mid-step.
        recorder.mark(phase)
        return result
