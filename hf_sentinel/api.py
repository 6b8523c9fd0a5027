"""`preflight` and `diagnose`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from hf_sentinel import settings
from hf_sentinel.data.base import Split
from hf_sentinel.data.chat.template import read_template
from hf_sentinel.data.paths import open_path
from hf_sentinel.data.vocabulary import find_tokenizer
from hf_sentinel.messages import InputError, unknown
from hf_sentinel.preflighting.options import DEFAULT_SCAN_SECONDS, Options
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.preflighting.run import run_preflight
from hf_sentinel.preflighting.stated import check_stated
from hf_sentinel.ranks import Ranks
from hf_sentinel.report import Report

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase

    from hf_sentinel.contract.live import LiveModel
    from hf_sentinel.loading.feed import Feed
    from hf_sentinel.loading.loader import Collator

    Model: TypeAlias = nn.Module | str | os.PathLike[str]

T = TypeVar("T")


def preflight(
    dataset: object,
    *,
    model: "Model | None" = None,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None" = None,
    collator: "Collator | None" = None,
    task: str | None = None,
    vocab_size: int | None = None,
    max_length: int | None = None,
    num_labels: int | None = None,
    split: str | Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    columns: Mapping[str, str] | None = None,
    id_column: str | None = None,
    excerpts: bool | None = None,
    scan_seconds: float | None = None,
    trust_remote_code: bool | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    **mistyped: object,
) -> Report:
    """Check every row of every split against what the model accepts. Nothing is trained or changed.

    Args:
        dataset: A Trainer, a dataset object, a list of dicts, a path, a glob or a Hub name.
        model: A model object, a Hub name or a folder. Weights are never fetched.
        tokenizer: An object or a name. It gives the pad token, the excerpts, and ids for raw text.
        collator: If given, a stored value counts only if the collator keeps it. It is called in another process.
        task: Overrides the guess from the columns.
        vocab_size, max_length, num_labels: Limits that win over measured ones.
        split: The splits to check. Default: all.
        ignore: Names of rules to leave out.
        columns: Stored names for the model's columns, as in `{"labels": "category"}`.
        id_column: A column to show beside each row number.
        excerpts: Quote rows in the report. Default true.
        scan_seconds: The time per split for large float columns and for your own data code. Default 10.
        trust_remote_code: Run the code that comes with a named model.
        chat_template: A Jinja template, or the path of one, to render conversations with instead of the tokenizer's.
    """
    for name in mistyped:
        raise TypeError(str(unknown("option", name, preflight.__kwdefaults__ or ())))
    options = Options(
        tokenizer=os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer,
        chat_template=None if chat_template is None else read_template(chat_template),
        task=settings.option("task", task, None, str),
        vocab_size=settings.option("vocab_size", vocab_size, None, int),
        max_length=settings.option("max_length", max_length, None, int),
        num_labels=settings.option("num_labels", num_labels, None, int),
        ignore=settings.names(settings.option("ignore", ignore, (), settings.names)),
        columns=columns or {},
        id_column=settings.option("id_column", id_column, None, str),
        excerpts=settings.excerpts(excerpts),
        scan_seconds=settings.option("scan_seconds", scan_seconds, DEFAULT_SCAN_SECONDS, float),
        trust_remote_code=settings.option("trust_remote_code", trust_remote_code, False, settings.switch),
    )
    chosen = settings.names(split or ())
    if isinstance(dataset, str | os.PathLike) and (model is None or isinstance(model, str)) and collator is None:
        return run_preflight(plan_scan(dataset, options, model=model, splits=chosen))
    from hf_sentinel.hosts.worker import kept_warm

    with kept_warm():
        if not hasattr(dataset, "callback_handler"):
            return run_preflight(plan_scan(dataset, options, model=model, collator=collator, splits=chosen))
        if model is not None or collator is not None:
            raise InputError("a Trainer brings its own model and collator; leave those arguments out")
        return preflight_trainer(dataset, options, chosen, heed_sentinel=excerpts is None)


def preflight_trainer(
    trainer: object,
    options: Options,
    splits: Iterable[str] = (),
    heed_sentinel: bool = False,
    ranks: Ranks | None = None,
) -> Report:
    """Check a trainer's datasets. With `heed_sentinel`, no row is quoted if the trainer's Sentinel quotes none."""
    from hf_sentinel.contract.live import LiveModel
    from hf_sentinel.loading.feed import feed_of
    from hf_sentinel.monitor.config import Config
    from hf_sentinel.trainers import adapter_for, restore
    from hf_sentinel.trainers.entry_points import callbacks_of

    adapter = adapter_for(trainer)
    if not (datasets := _chosen(adapter.datasets(), splits)):
        raise InputError("the Trainer has no dataset. Give it a train_dataset or an eval_dataset.")
    configs = [getattr(callback, "config", None) for callback in callbacks_of(trainer)] if heed_sentinel else []
    private = any(isinstance(config, Config) and not config.excerpts for config in configs)
    tokenizer = adapter.tokenizer if options.tokenizer is None else options.tokenizer
    options = replace(options, tokenizer=tokenizer, excerpts=options.excerpts and not private)
    feeds = {name: feed_of(adapter, name, dataset, options.scan_seconds) for name, dataset in datasets.items()}
    return run_preflight(ScanPlan(feeds, options, name=adapter.name, model=LiveModel(adapter, restore), ranks=ranks))


def plan_scan(
    dataset: object,
    options: Options,
    *,
    model: "Model | None" = None,
    collator: "Collator | None" = None,
    splits: Iterable[str] = (),
    ranks: Ranks | None = None,
) -> ScanPlan:
    """Return a preflight that is ready to run, for commands that go on to use its splits."""
    sources: Mapping[str, Split | Feed]
    if not isinstance(dataset, str | os.PathLike):
        from hf_sentinel.data.objects import named_datasets
        from hf_sentinel.loading.feed import source_of

        name, parts = "the dataset", _chosen(named_datasets(dataset), splits)
        sources = {key: source_of(key, part, collator, options.scan_seconds) for key, part in parts.items()}
    elif collator is not None:
        raise InputError("a collator needs rows in Python. Load the dataset first, and give the object.")
    else:
        name = os.fspath(dataset)
        sources = _chosen(open_path(name), splits)
    if not sources:
        raise InputError(f"{name} is empty: it has no splits")
    if not isinstance(options.tokenizer, str):
        options = replace(options, tokenizer=find_tokenizer(options.tokenizer, collator))
    plan = ScanPlan(sources, options, name=name, model=None if model is None else _model_of(model), ranks=ranks)
    check_stated(plan)
    return plan


def _model_of(model: "Model") -> "str | LiveModel":
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not hasattr(model, "named_parameters"):
        raise InputError(f"a {type(model).__name__} is no model. Give a model object, a Hub name or a folder.")
    from hf_sentinel.contract.live import LiveModel
    from hf_sentinel.trainers import PlainLoop, restore

    return LiveModel(PlainLoop(model), restore)


def _chosen(splits: Mapping[str, T], names: Iterable[str]) -> Mapping[str, T]:
    for name in names:
        if name not in splits:
            raise unknown("split", name, splits)
    return {name: splits[name] for name in names} or splits


def diagnose(
    output_dir: str | os.PathLike[str], *more_dirs: str | os.PathLike[str], rerun: bool = False, trust: bool = False
) -> Report:
    """Say how the latest run in a folder ended, and why it failed or spiked, from its files alone.

    Args:
        output_dir: The run's output folder, its run folder, or one attempt in that.
        more_dirs: The same run's folders from machines that share no disk, in any order.
        rerun: If no verdict is proven, run the recorded command again up to the failing step.
        trust: Load a record that another user wrote. This runs their code.
    """
    from hf_sentinel.diagnosis.post_mortem import examine
    from hf_sentinel.diagnosis.spikes.answers import explain_spikes
    from hf_sentinel.recording.folder import attempts_at

    attempt, *copies = attempts_at([Path(folder) for folder in (output_dir, *more_dirs)])
    report = examine(attempt, *copies, trust=trust)
    if rerun and report.diagnosis and report.diagnosis.verdict == "inconclusive":
        from hf_sentinel.supervisor.rerun import run_again

        report = run_again(attempt, report, trust=trust)
    explain_spikes(report, attempt, trusted=trust)
    if not settings.excerpts(None):
        report.hide_excerpts()
    return report
