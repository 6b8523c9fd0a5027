"""`watch`, for a hand-written PyTorch or Accelerate loop."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from hf_sentinel import settings
from hf_sentinel.integrations.supervision import supervised
from hf_sentinel.messages import survived
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.loop_run import LoopRun, WatchedLoader
from hf_sentinel.probe.step import Batch, Loss
from hf_sentinel.probe.wrappers import unwrapped
from hf_sentinel.supervisor.job import Job
from hf_sentinel.trainers.loop import PlainLoop


@contextmanager
def watch(
    model: torch.nn.Module,
    loader: Iterable[Batch],
    *,
    run_dir: str | os.PathLike[str] | None = None,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **options: object,
) -> Iterator[Iterable[Batch]]:
    """Check the data of a training loop of your own, and name the row if the loop crashes.

    Iterate what this yields in place of `loader`, once per epoch, inside the `with` block.

    Args:
        model: The model, wrapped by Accelerate or not.
        loader: The DataLoader that the loop reads.
        run_dir: The run's output folder; the record goes into its `_sentinel`. Default: the current folder.
        loss: `loss(model, batch)`, for measuring and replay. Default: `model(**batch).loss`.
        optimizer: If given, the run stops before an update with non-finite gradients.
        options: As for `Sentinel`.
    """
    config = Config.resolve(options | {"run_dir": run_dir})
    run = None
    if not settings.disabled():
        with survived("Sentinel could not attach to this loop; training goes on"):
            Job.begin_run()
            config, supervisor = supervised(config)
            run = LoopRun(config, PlainLoop(unwrapped(model), loader, loss), loader, optimizer, supervisor)
    if run is None:
        yield loader
        return
    try:
        yield WatchedLoader(run)
    except BaseException as error:
        run.failed(error)
        raise
    else:
        run.attempt.endings.end_as_told() if run.attempt.recorder.was_told_to_end else run.attempt.endings.finish()
    finally:
        run.close()
