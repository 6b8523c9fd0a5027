"""The ways that an attempt ends: finished, told to end, stopped by Sentinel, or crashed. None touches a dead device."""

import socket
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NoReturn

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.placing import Placer
from hf_sentinel.checking.reporter import report_of
from hf_sentinel.contract import Contract
from hf_sentinel.data.base import RowFields
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.diagnosis import verdicts
from hf_sentinel.diagnosis.blamed_rows import BlamedRows
from hf_sentinel.diagnosis.first_crash import first_crashes
from hf_sentinel.diagnosis.interruptions import report_on_interruption
from hf_sentinel.diagnosis.post_mortem import AUTOMATIC_SECONDS, judge
from hf_sentinel.diagnosis.verdicts import InPlace
from hf_sentinel.failure import NON_FINITE_GRADIENTS, Failure, only_written_words
from hf_sentinel.messages import InputError, log, survived
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.content import Content
from hf_sentinel.monitor.in_place import LiveEvidence
from hf_sentinel.monitor.loaders.tap import Tap
from hf_sentinel.monitor.unwanted import SkipRowsRefused
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording.folder import living, records_of
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.report import Diagnosis, Example, Report, SentinelError
from hf_sentinel.report.quotes import unquoted_exception
from hf_sentinel.report.text import headline, shell_word
from hf_sentinel.rows.row_map import RowMap

_TIME_FOR_OTHER_RANKS = 10


class Endings:
    def __init__(
        self,
        config: Config,
        recorder: Recorder,
        ranks: Ranks,
        datasets: Mapping[str, object],
        *,
        name: str,
        row_maps: dict[str, RowMap],
        live: LiveEvidence,
        contract: Callable[[], Contract | None],
        vocabulary: Vocabulary | None,
        leave_the_report: Callable[[], bool],
    ) -> None:
        self._leave_the_report, self._is_printed_outside = leave_the_report, False
        self._config, self._recorder, self._ranks, self._passing = config, recorder, ranks, recorder.site.passing
        self.content = Content(recorder, ranks, holds_rows=config.record == "batches")
        self.datasets, self._output_dir = dict(datasets), recorder.folder.output_dir
        self._row_maps, self._live, self._contract = row_maps, live, contract
        self.name, self.report, self._vocabulary = name, Report(dataset=name), vocabulary

    def numbers_are_the_loaders(self) -> None:
        """Say from now on that row numbers index the training loader's dataset, and not the one that the user gave."""
        self.datasets.pop("train", None)
        self.name = self.report.dataset = "the dataset of the training loader"
        self._recorder.rename_dataset(self.name)

    def mention_last_death(self) -> None:
        if self._ranks.rank:
            return
        with suppress(InputError, OSError, IndexError):
            records = records_of(
                last := [one for one in self._recorder.folder.attempts() if one != self._recorder.attempt][-1]
            )
            died = [crash for crash in first_crashes(records) if not crash.raised and not crash.record.alive]
            if died and not died[0].failure.from_outside:
                status = died[0].record.status
                log.warning(
                    "the last run in this folder died at step %d (%s, %s). To see why: hf-sentinel diagnose %s",
                    status.step,
                    status.phase,
                    died[0].failure.type,
                    shell_word(last),
                )

    def report_of(self, seen: Sequence[Observation], diagnosis: Diagnosis | None = None) -> Report:
        report = report_of(seen, self._row_maps, self._read, self._contract(), self._vocabulary, diagnosis=diagnosis)
        report.dataset = self.name
        return report

    def with_warnings(self, report: Report) -> Report:
        """Add to a report that will replace the run's own what that one has warned of."""
        report.findings += [finding for finding in self.report.findings if finding.severity == "warning"]
        report.dataset, report.model = self.name, self.report.model
        return report

    def placer(self, split: str) -> Placer:
        return Placer(self._row_maps.get(split, RowMap()), partial(self._read, split), self._vocabulary)

    def _read(self, split: str, rows: Collection[int]) -> dict[int, RowFields]:
        records, recorder = [], self._recorder
        with suppress(InputError):
            records = [Record(recorder.attempt / recorder.path.name)] if recorder.working else []
        return BlamedRows(self.datasets, records).read(split, rows)

    def add(self, seen: Sequence[Observation]) -> Report:
        """Add findings to the run's report, and return a report of those alone."""
        fresh = self.report_of(seen)
        self.report.findings += fresh.findings
        self.report.notes += [note for note in fresh.notes if note not in self.report.notes]
        return fresh

    def save(self, report: Report, *, on_any_rank: bool = False) -> None:
        self._keep_private(report)
        if self._recorder.working and (self._keeps_the_report or on_any_rank) and not (self._passing and report.ok):
            self._recorder.report(report)

    @property
    def _keeps_the_report(self) -> bool:
        return self._ranks.leads or self._recorder.is_first_on_its_disk

    def _keep_private(self, report: Report) -> None:
        if not self._config.excerpts:
            report.hide_excerpts()

    def show(self, report: Report) -> None:
        self._keep_private(report)
        if "ipykernel" in sys.modules:
            sys.modules["IPython.display"].display(report)
        else:
            log.error("\n%s", report)

    def finish(self) -> None:
        if self._passing:
            self._recorder.discard()
            return
        self.report.status = "finished"
        self.save(self.report)
        self._recorder.end("finished")
        self.content.after_finishing()

    def end_as_told(self) -> None:
        """End a run that has outlived SIGTERM and then stopped. Its ranks may be out of step, so none is asked."""
        recorder = self._recorder
        recorder.end("interrupted")
        with survived("it could not be said why the run has ended"):
            deadline = time.monotonic() + _TIME_FOR_OTHER_RANKS  # They may still be writing the checkpoint.
            while not self._ranks.rank and living(recorder.attempt) and time.monotonic() < deadline:
                time.sleep(0.2)
            report = None if self._ranks.rank else report_on_interruption(records_of(recorder.attempt), self.report)
            if report and report.diagnosis:
                self.save(report)
                log.warning("%s: %s", report.diagnosis.verdict, report.diagnosis.cause)
                log.warning("the run has not finished; next: %s", report.diagnosis.next)
        self.content.after_failing(tells=self._ranks.leads)

    def stop(self, report: Report, state: Literal["stopped", "failed"] = "stopped") -> NoReturn:
        report.status = state
        self.save(report)
        self._recorder.end(state) if state == "stopped" else None
        self._ranks.any(False)  # No rank exits, and so gets the rest killed, before the report is written.
        found = report.diagnosis
        untrained = found is None or (state == "stopped" and self._recorder.step <= 1 and not found.checkpoint)
        if untrained and not self._passing:
            self.content.after_a_stop_before_training()
        else:
            self.content.after_failing(tells=self._ranks.leads)
        self._ranks.any(False)
        raise SentinelError(report)

    def stop_on_bad_batch(
        self, seen: list[Observation], tap: Tap, rank: int, epoch: int, checkpoint: str | None
    ) -> NoReturn:
        rows = sorted({row for one in seen for row in one.rows})
        example = next((example for one in seen for example in one.examples), Example(row=None))
        in_data, unsteady = any(one.count for one in seen), any(one.unsteady for one in seen)
        advice = verdicts.after_bad_rows(self._output_dir, checkpoint) if rows else seen[0].fix or ""
        evidence = ["the guard found the error in the collated batch, before the model ran on it"]
        evidence += [f"the data is a stream, so rows are positions in epoch {epoch}"] if tap.streamed and rows else []
        evidence += (
            ["this loader does not tell its rows, so only places in the batch are given"]
            if in_data and not rows and not unsteady
            else []
        )
        evidence += [f"a resumable checkpoint is in {checkpoint}"] if checkpoint else []
        diagnosis = Diagnosis(
            verdict="bad-sample" if in_data else "bad-setup",
            split=tap.split,
            rows=rows,
            step=self._recorder.step,
            rank=rank,
            host=self._ranks.hosts().get(rank),
            epoch=epoch,
            cause=seen[0].message,
            evidence=evidence,
            column=seen[0].column,
            position=example.position,
            checkpoint=checkpoint,
            next=self._row_maps.get(tap.split, RowMap()).worded(advice),
        )
        report = self.report_of(seen, diagnosis)
        self.stop(self.with_warnings(report))

    def stop_on_gradients(self, checkpoint: str | None, *, in_time: bool = True) -> NoReturn:
        self._recorder.end("failed", NON_FINITE_GRADIENTS)
        self._ranks.any(False)
        wanted = in_time and self._config.diagnose and self._recorder.working
        in_step = self._live.explain_in_step(self.datasets, wanted=wanted)
        shown = self._ranks.each(lambda: in_step or (self._in_place(NON_FINITE_GRADIENTS, None) if wanted else {}))
        in_place = {rank: found for part in shown for rank, found in part.items()}
        # Every rank is alive and waiting, so there is time for a replay even with several.
        witness = next((rank for rank, found in in_place.items() if found.is_final), None)
        judges = self._keeps_the_report if witness is None else witness == self._ranks.rank
        diagnose = partial(self._diagnose, NON_FINITE_GRADIENTS, in_place, replay=True, all_ranks=self._ranks.connected)
        # Without a shared disk each machine judges its own ranks.
        reports = filter(None, self._ranks.each(lambda: diagnose() if judges else None))
        report = max(reports, key=_strength)
        assert report.diagnosis
        when = "before the update" if in_time else "after the update, so no checkpoint was saved"
        # Under any other verdict, an earlier update may have broken the weights.
        saved = "a clean checkpoint" if report.diagnosis.verdict in ("bad-sample", "bad-combination") else "its state"
        stopped = f"the run was stopped {when}" + (f"; {saved} is in {checkpoint}" if checkpoint else "")
        report.diagnosis = replace(
            report.diagnosis, checkpoint=checkpoint, evidence=[*report.diagnosis.evidence, stopped]
        )
        self.stop(report, "failed")

    def crashed(self, error: BaseException, *, retried: bool = False) -> None:
        """Attach the diagnosis to the user's exception. `retried`: Trainer will try again with a smaller batch."""
        recorder = self._recorder
        with survived("the report may be printed twice"):
            self._is_printed_outside = self._leave_the_report()
        if isinstance(error, SentinelError | SkipRowsRefused):
            recorder.end("stopped") if recorder.is_open else None
            return
        with survived("it could not be said why the run has ended"):
            # A handler may exit, and a signal that goes to the whole job also ends the loader's workers.
            is_told = recorder.is_open and not self._passing and recorder.was_told_to_end
            if is_told and (not isinstance(error, Exception) or Failure.of(error).kind == "signal"):
                self.end_as_told()
                return
        if not isinstance(error, Exception) or type(error).__name__ == "TrialPruned":
            recorder.end("interrupted") if recorder.is_open else None  # Ctrl-C may have ended a diagnosis.
            if isinstance(error, Exception):  # A search goes on to its end after it has pruned a trial.
                self.content.after_finishing()
            else:
                self.content.after_failing(tells=self._ranks.leads)
            return
        is_final = True
        try:
            with survived("the crash could not be diagnosed"):
                failure = self._record_failure(error)
                is_final = not (failure.kind == "peer" or (retried and failure.kind == "memory"))
                if is_final and recorder.working:
                    self._explain(failure, error)
        finally:  # Ctrl-C ends the diagnosis, and is raised in the place of the user's exception.
            if is_final:
                self.content.after_failing(tells=True)

    def _record_failure(self, error: Exception) -> Failure:
        failure = Failure.of(error)
        callers = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        innermost = next((name for name in reversed(callers) if name in ("call_event", "evaluation_loop")), None)
        if failure.kind != "device" and innermost == "call_event":
            self._recorder.mark("between steps")  # Another callback raised.
        self._recorder.end("failed", _without_data(failure, error) if self._config.record == "ids" else failure)
        return failure

    def _explain(self, failure: Failure, error: Exception) -> None:
        alone, in_place = self._ranks.size == 1, self._in_place(failure, error)
        for found in in_place.values():
            if not (alone or found.is_final):  # `diagnose` would not start the worker for a verdict that is stored.
                found.conclusion = None
        report = self._diagnose(failure, in_place, replay=alone)
        self.save(report, on_any_rank=True)
        if self._is_printed_outside:  # The script may catch the exception, and go on.
            log.error("step %d failed; its report is in %s", self._recorder.step, self._recorder.report_path)
        else:
            self.show(report)
        assert report.diagnosis
        cause, path = report.diagnosis.cause, self._recorder.report_path
        error.add_note(f"hf-sentinel: {headline(report)}: {cause}\nreport: {path}")

    def _in_place(self, failure: Failure, error: BaseException | None) -> dict[int, InPlace]:
        wanted = self._config.diagnose and self._recorder.working
        return self._live.explain(failure, error, self.datasets) if wanted else {}

    def _diagnose(
        self, failure: Failure, in_place: dict[int, InPlace], *, replay: bool, all_ranks: bool = False
    ) -> Report:
        recorder = self._recorder
        next_step = f"hf-sentinel diagnose {shell_word(self._output_dir)}"
        unknown = Diagnosis(
            verdict="inconclusive", source_rows=[], step=recorder.step, cause=str(failure), next=next_step,
            rank=self._ranks.rank, host=socket.gethostname() if self._ranks.size > 1 else None,
        )  # fmt: skip
        report = self.with_warnings(Report(diagnosis=unknown, status="failed"))
        if self._config.diagnose and recorder.working:
            with survived("the failure could not be diagnosed"):
                is_settled = any(found.is_final for found in in_place.values())
                if replay and not is_settled and recorder.phase != "between steps":
                    log.info("step %d failed; replaying it in a fresh process (at most a minute)", recorder.step)
                records = records_of(recorder.attempt) if all_ranks else [Record(recorder.attempt / recorder.path.name)]
                report = judge(
                    records,
                    seconds=AUTOMATIC_SECONDS if replay else 0,
                    datasets=self.datasets,
                    row_maps=self._row_maps,
                    in_place=in_place,
                )
        return report


def _strength(report: Report) -> tuple[bool, bool]:
    assert report.diagnosis
    return bool(report.diagnosis.rows), report.diagnosis.verdict != "inconclusive"


def _without_data(failure: Failure, error: BaseException) -> Failure:
    return failure.rewritten(lambda message: only_written_words(unquoted_exception(message), error))
