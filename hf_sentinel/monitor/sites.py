"""Where each kind of run is recorded."""

from pathlib import Path

from hf_sentinel.monitor.config import Config
from hf_sentinel.recording.folder import NAME, RunFolder
from hf_sentinel.recording.site import Site
from hf_sentinel.trainers.stock import StockTrainer


def site_of_trainer(config: Config, adapter: StockTrainer, trial: object, *, trains: bool) -> Site:
    args = adapter.trainer.args
    return Site(
        RunFolder(Path(config.run_dir or adapter.output_dir(trial) / NAME)),
        Path(args.output_dir).absolute(),
        passing=not trains,
        pushes=bool(args.push_to_hub),
    )


def site_of_loop(config: Config) -> Site:
    """A loop's `run_dir` is its output folder. The current folder is only a default, and may hold other runs."""
    given = Path(config.run_dir or ".")
    folder = RunFolder(given if given.name == NAME else given / NAME)
    return Site(folder, folder.output_dir if config.run_dir else None)
