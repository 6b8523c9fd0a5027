"""One `train()` as a rehearsal. The trainer's own loop runs it, under Sentinel, and it never returns."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from transformers.trainer_utils import get_last_checkpoint

from hf_sentinel.failure import Failure
from hf_sentinel.messages import counted, log
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.patches import Patches
from hf_sentinel.rehearsal import saving
from hf_sentinel.rehearsal.evaluation import RehearsedEvaluation
from hf_sentinel.rehearsal.journal import Journal
from hf_sentinel.rehearsal.progress import Fitting, RankProgress, Rehearsal, has_read_training_rows, progress_files
from hf_sentinel.rehearsal.reloading import Reloading
from hf_sentinel.rehearsal.resources import wait_for
from hf_sentinel.rehearsal.scratch import Scratch
from hf_sentinel.rehearsal.steps import Stepper
from hf_sentinel.rehearsal.words import in_time
from hf_sentinel.report import Check, Finding, SentinelError
from hf_sentinel.report.text import headline
from hf_sentinel.rules.checkpoints.checkpoint_unloadable import CheckpointUnloadable
from hf_sentinel.rules.checkpoints.weights_not_saved import WeightsNotSaved
from hf_sentinel.trainers import steering
from hf_sentinel.trainers.callers import SAVING_CALLS, names_in_callers
from hf_sentinel.trainers.hooks import HookedCall, TrainerListener
from hf_sentinel.trainers.milestones import Milestones, most_kept
from hf_sentinel.trainers.stock import StockTrainer

_ENDLESS = 1_000_000


def end_process(code: int) -> NoReturn:
    """End the process without an exception, on which the script's `except` or `finally` might save or push a model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


class Rehearser(TrainerListener):
    def __init__(
        self,
        adapter: StockTrainer,
        plan: Rehearsal,
        job: Path,
        *,
        attempt: Callable[[], Attempt],
        refuse: Callable[[str], NoReturn],
        excerpts: bool,
    ) -> None:
        """`attempt` returns the monitor's attempt, and may be called once training has begun."""
        self._adapter, self._trainer, self._args = adapter, adapter.trainer, adapter.trainer.args
        self._plan, self._fitting, self._job, self._attempt, self._refuse = plan, plan.fitting, job, attempt, refuse
        self._scratch = Scratch(job, plan.name)
        output = str(self._scratch.real(self._args.output_dir))
        progress = RankProgress(rank=self._args.process_index, output=output, excerpts=excerpts)
        self._journal = Journal(progress, job, self._args.device)
        self._called = names_in_callers()
        self._evaluates = adapter.is_scheduled("eval")
        self._run: Stepper | None = None
        self._batch: object = None
        """The last batch that was trained on."""

    @property
    def is_stepping(self) -> bool:
        """Whether the updates that happen are ones that the rehearsal counts, and so will end."""
        return self._run is not None and self._run.is_on_course

    def rehearse(self, train: steering.Train, checkpoint: object) -> NoReturn:
        """`checkpoint` is what the script gave as `resume_from_checkpoint`."""
        journal = self._journal
        if checkpoint is True:
            checkpoint = self._last_checkpoint()
        log.addFilter(self._is_worth_saying)
        try:
            journal.write()
            checkpoint = self._prepare(checkpoint)
            self.listen_to(self._trainer, Patches())
            train(checkpoint)
            self._refuse("train() returned without a step to rehearse; the run may have finished already")
        except Exception as error:
            journal.progress.failure = failure = Failure.of(error)
            journal.write()
            if not isinstance(error, SentinelError) and not (self._fitting and failure.kind == "memory"):
                _print_without_our_note(error, str(self._job), self._plan.name)
        finally:
            end_process(1)

    def _last_checkpoint(self) -> str:
        """Return the last checkpoint, or raise Trainer's own error, which the script may catch to begin afresh."""
        progress = self._journal.progress
        if found := get_last_checkpoint(self._scratch.in_place_of(self._args.output_dir)):
            return found
        error = ValueError(f"No valid checkpoint found in output directory ({progress.output})")
        progress.failure = Failure.of(error)
        self._journal.write()
        raise error

    def _is_worth_saying(self, record: logging.LogRecord) -> bool:
        """Filter out errors, which the supervisor reports, and all that a repeated start of the command logs."""
        return record.levelno < logging.ERROR and not (self._fitting or self._plan.evaluates_all)

    def _prepare(self, checkpoint: object) -> str | bool:
        """Redirect the trainer's outputs, and return the real checkpoint to resume from, or False."""
        args = self._args
        steering.publish_nothing(args)
        steering.remove_loggers(self._trainer)
        args.output_dir = self._scratch.in_place_of(args.output_dir)  # The script may have set it afterwards.
        self._trainer.accelerator.wait_for_everyone()
        if len(progress_files(self._job)) < args.world_size:
            self._refuse("some ranks are not under this command. Put `run` in front of srun, or use one machine")
        if args.process_index == 0:
            self._scratch.move_in(args.output_dir)
        self._trainer.accelerator.wait_for_everyone()
        args.eval_on_start, args.ignore_data_skip = False, True
        if self._fitting:
            args.max_steps = _ENDLESS
        if not checkpoint:
            return False
        saved = self._scratch.real(str(checkpoint))
        return str(saved if saved.exists() else checkpoint)  # The script may have fetched it into the stand-in.

    def on_train_loader(self, _: object) -> None:
        if self._args.auto_find_batch_size:  # Trainer may be beginning again, with a smaller batch.
            self._run = None

    def around_fetch(self, call: HookedCall) -> Any:
        """The monitor's hook lies around this one, so the preflight has seen the run's real sampler."""
        if self._run is None:
            self._note_preflight()
            self._run = Stepper(self._adapter, self._attempt(), self._journal, self._fitting)
        return self._run.fetch(call, call.value)

    def around_step(self, call: HookedCall) -> Any:
        self._batch = dict(call.value) if isinstance(call.value, Mapping) else None
        return call()

    def _note_preflight(self) -> None:
        attempt, journal = self._attempt(), self._journal
        journal.begin("preflight")
        report = attempt.endings.report
        if attempt.config.on_bad_row == "skip":  # The run would have been stopped for an error that it cannot skip.
            report = replace(report, findings=list(map(_as_skipped, report.findings)))
        if report.splits:
            journal.progress.preflight = report
        if report.errors:
            journal.add(Check(name="preflight", status="problem", detail=headline(report)))
        elif has_read_training_rows(report):
            journal.passed(headline(report))
        else:
            journal.left_out(
                "preflight", "it read no training rows" if attempt.config.preflight else "it is turned off"
            )

    def around_milestones(self, call: HookedCall) -> None:
        milestones = Milestones(self._trainer, call)
        if not (run := self._run):
            self._refuse("its training loop is not the one that Sentinel knows")
        run.after_step()
        if not (run.is_over or self._trainer.control.should_training_stop):
            return
        self._attempt().recorder.mark("between steps")
        milestones.log()
        if self._fitting:
            self._fit_evaluation(milestones, self._fitting)
        else:
            self._late_things(milestones, run)
        self._journal.progress.finished = True
        self._journal.write()
        self._trainer.accelerator.wait_for_everyone()
        end_process(0)

    def _fit_evaluation(self, milestones: Milestones, fitting: Fitting) -> None:
        evaluation = RehearsedEvaluation(self._adapter, self._attempt(), self._journal)
        for size in fitting.sizes if fitting.split != "train" else ():
            evaluation.run(milestones, {fitting.split: size})
            wait_for(self._args.device)
            self._journal.progress.fitted += 1
            self._journal.write()

    def _late_things(self, milestones: Milestones, run: Stepper) -> None:
        """Rehearse evaluation, saving and loading, if they are scheduled or the script seems to do them afterwards."""
        adapter, journal, ahead = self._adapter, self._journal, run.remaining
        seconds = run.seconds_each * ahead.steps
        if self._evaluates or (self._trainer.eval_dataset is not None and "evaluate" in self._called):
            journal.begin("evaluation")
            evaluation = RehearsedEvaluation(adapter, self._attempt(), journal, whole=self._plan.evaluates_all)
            evaluation.run(milestones)
            wait_for(self._args.device)
            journal.passed("; ".join(evaluation.told) or "the trainer's own evaluate()")
            seconds += evaluation.seconds * max(ahead.evaluations, 1)
        else:
            journal.left_out("evaluation", "none is scheduled")
        if ahead.saves or self._called & SAVING_CALLS:
            reloading = Reloading(adapter, self._batch) if self._args.should_save else None
            folder, each = saving.save(adapter, milestones, journal, checkpoint=bool(ahead.saves))
            if ahead.saves:
                warns = CheckpointUnloadable().name not in self._attempt().config.ignore
                saving.load(adapter, milestones, journal, folder, warns=warns)
            warns = WeightsNotSaved().name not in self._attempt().config.ignore
            with self._attempt().ranks.busy():
                if reloading:
                    saving.reload(reloading, journal, folder, warns=warns)
            real, saves = Path(journal.progress.output), max(ahead.saves, 1)
            saves_at_end = bool(ahead.saves and self._called & SAVING_CALLS)
            journal.add(saving.disk_check(folder, real, saves, most_kept(self._trainer), model_too=saves_at_end))
            seconds += each * saves
        else:
            journal.left_out("save", "none is scheduled")
        parts = [counted(ahead.steps, "step"), counted(ahead.evaluations, "evaluation"), counted(ahead.saves, "save")]
        journal.add(Check(name="time", status="ok", detail=f"roughly {in_time(seconds)} for {', '.join(parts)}"))


def _print_without_our_note(error: Exception, *folders: str) -> None:
    """Print the error without the note that points into these folders, which are about to be deleted."""
    notes = getattr(error, "__notes__", ())
    error.__notes__ = [note for note in notes if not any(folder in note for folder in folders)]
    traceback.print_exception(error)


def _as_skipped(finding: Finding) -> Finding:
    if finding.severity != "error":
        return finding
    return replace(finding, severity="warning", message=f"{finding.message} (the run skips them)")
