"""Guarding and recording a Trainer's evaluation loop."""

from collections.abc import Callable, Sized
from typing import Any

from hf_sentinel.integrations.attempt import Attempt
from hf_sentinel.integrations.patches import Patches
from hf_sentinel.integrations.tap import is_prepared


def watched_evaluation(attempt: Attempt, trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands around `Trainer.evaluation_loop`."""
    loader, rest = (args[0], args[1:]) if args else (kwargs.pop("dataloader"), ())
    predicting = (rest[0] if rest else kwargs.get("description")) == "Prediction"
    split = "test" if predicting else _split_of(attempt, loader, kwargs.get("metric_key_prefix", "eval"))
    recorder = attempt.recorder
    recorder.step, recorder.split = trainer.state.global_step, split

    def prediction_step(step: Callable[..., Any], *step_args: Any, **step_kwargs: Any) -> Any:
        envelopes = tap.take(1)
        for envelope in envelopes:
            recorder.batch(batch := attempt.recorded(envelope, split))
            recorder.batch_number = batch.number
        attempt.settle(envelopes, tap)
        recorder.mark("evaluation")
        result = step(*step_args, **step_kwargs)
        recorder.mark("between steps")
        return result

    def compute_metrics(compute: Callable[..., Any], *metric_args: Any, **metric_kwargs: Any) -> Any:
        recorder.mark("metrics")
        result = compute(*metric_args, **metric_kwargs)
        recorder.mark("between steps")
        return result

    with Patches() as patches:
        tap = attempt.tap(loader, split, patches)
        patches.around(trainer, "prediction_step", prediction_step)
        if trainer.compute_metrics is not None:
            patches.around(trainer, "compute_metrics", compute_metrics)
        result = original(loader if is_prepared(loader) else tap, *rest, **kwargs)
        attempt.settle([], tap)
    return result


def _split_of(attempt: Attempt, loader: Any, prefix: str) -> str:
    """Row numbers must not be read against another dataset, and a callback may evaluate any under any prefix."""
    known = attempt.datasets
    if "train" not in known and len(known) == 1:
        return next(iter(known))
    given, named = getattr(loader, "dataset", None), known.get(prefix)
    differs = isinstance(given, Sized) and isinstance(named, Sized) and len(given) != len(named)
    return f"eval_{prefix}" if prefix == "train" or differs else prefix
