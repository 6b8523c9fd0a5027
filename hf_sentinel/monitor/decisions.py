"""Whether the run goes on, skips or stops. The ranks decide together."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.wording import setup_observation
from hf_sentinel.data.objects import is_stream
from hf_sentinel.frameworks import current_launch
from hf_sentinel.messages import counted, listed, log, survived
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.endings import Endings
from hf_sentinel.monitor.loaders.tap import Tap
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.skipping import Skip, SkipLog
from hf_sentinel.monitor.unwanted import Unwanted
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import formats
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.report import Diagnosis, Report
from hf_sentinel.report.fixes import option
from hf_sentinel.report.text import headline
from hf_sentinel.rows.records import FilePlace
from hf_sentinel.rows.search import SECONDS
from hf_sentinel.rules.base import Advice, Rule, Ruling


class _BadBatch(NamedTuple):
    rank: int
    epoch: int
    observations: list[Observation]


class Decisions:
    def __init__(
        self, config: Config, recorder: Recorder, ranks: Ranks, endings: Endings, skips: SkipLog, unwanted: Unwanted
    ) -> None:
        self._mode, self._recorder, self._ranks, self._endings = config.on_bad_row, recorder, ranks, endings
        self.skips, self._unwanted, self._ignored = skips, unwanted, config.ignore
        self.save_checkpoint: Callable[[], str | None] = lambda: None
        """Saves a checkpoint for a stop and returns its path. A run that can save one sets this."""
        self.warned_batches = 0
        self.left_out: list[BatchNote] = []
        """Skips that are still to be logged, and whose batches may never reach a step."""
        self._warned: set[tuple[str, str | None]] = set()
        self._places: dict[object, list[FilePlace]] = {}
        self._seconds_to_search: float = SECONDS

    def after_preflight(self, report: Report, *, can_skip: bool = False) -> None:
        """Stop on the preflight's errors, or else note that their rows are to be left out."""
        said, self._endings.report = self._endings.report.findings, report
        if self._mode != "warn":
            if self._must_stop(report):
                if can_skip and current_launch() and self._mode == "stop" and self._are_few_rows(report):
                    report.notes.append(f"to train without these rows, set {option('on_bad_row', 'skip')}")
                self._endings.stop(report)
            for finding in report.errors:
                self._unwanted.add(finding.split or "", finding.all_rows, finding.all_source_rows, finding.rule)
        if self._ranks.leads and report.findings:
            log.warning("\n%s", report)
        elif self._ranks.leads:
            log.info("%s", headline(report))
        report.findings += said
        self._endings.save(report)

    def _must_stop(self, report: Report) -> bool:
        for finding in report.errors:
            split, rows, theirs = finding.split, finding.all_rows, finding.all_source_rows
            if not len(rows) or (self._mode == "stop" and not self._unwanted.covers(split or "", rows, theirs)):
                return True
        if (count := self._bad_rows(report)) > self.skips.limit:
            report.notes.append(self._too_many(count))
        return count > self.skips.limit

    def _are_few_rows(self, report: Report) -> bool:
        return all(len(one.all_rows) for one in report.errors) and self._bad_rows(report) <= self.skips.limit

    def _bad_rows(self, report: Report) -> int:
        """Count the rows that have an error, and that the user has not asked to skip."""
        numbers = ((one, one.all_rows if one.all_source_rows is None else one.all_source_rows) for one in report.errors)
        bad = {(finding.split, int(row)) for finding, rows in numbers for row in rows}
        return sum(not self._unwanted.is_requested(split, row) for split, row in bad)

    def _too_many(self, count: int) -> str:
        return f"{counted(count, 'bad row')} exceed max_skipped={self.skips.limit}: that many mean a broken set-up"

    def settle(self, notes: Sequence[BatchNote], tap: Tap) -> None:
        """Log the skips of a step's batches, and warn or stop for their findings. Call this before they run."""
        eventful = [note for note in (*self.left_out, *notes) if note.observations or note.skipped]
        if not self._ranks.any(bool(eventful)):
            return
        self.left_out, step = [], self._recorder.step
        skips, bad = list[Skip](), list[_BadBatch]()
        for note in eventful:
            dispatched = tap.notes_per_batch > 1 and note in notes
            rank = notes.index(note) % tap.notes_per_batch if dispatched else self._ranks.rank
            for row, why in (note.skipped or {}).items():
                content = (note.skipped_contents or {}).get(row)
                skips.append(Skip(tap.split, row, why, step, note.epoch, rank, content=content))
            bad += [_BadBatch(rank, note.epoch, note.observations)] if note.observations else []
        gathered = self._ranks.gather((skips, bad))
        bad = [batch for _, part in gathered for batch in part]
        seen = [one for batch in bad for one in batch.observations]
        if bad and self._mode == "skip" and self._ranks.leads and not any(len(one.rows) for one in seen):
            skip = option("on_bad_row", "skip")
            log.warning("%s cannot be followed here, as no row of the bad batch can be singled out", skip)
        if bad and self._mode != "warn":
            self._endings.stop_on_bad_batch(seen, tap, bad[0].rank, bad[0].epoch, self.save_checkpoint())
        self.warn(seen, len(bad))
        self.skip([skip for part, _ in gathered for skip in part])

    def warn(self, seen: Sequence[Observation], batches: int) -> None:
        self.warned_batches += batches
        if not (fresh := [one for one in seen if (one.rule, one.split) not in self._warned]):
            return
        self._warned |= {(one.rule, one.split) for one in fresh}
        report = self._endings.add(fresh)
        if self._ranks.leads:
            why = f" ({option('on_bad_row', 'warn')})" if report.errors else ""
            report.notes.insert(0, f"the run goes on{why}" + "; later batches like it are only counted" * bool(batches))
            self._endings.show(report)

    def advise(self, rule: Rule, advice: Advice) -> None:
        """Warn of something that no row is to blame for."""
        self.rule_on([(rule, advice._replace(certain=False))])

    def rule_on(self, rulings: Sequence[Ruling], *, has_progress: bool = False) -> None:
        """Report what no row is to blame for, and stop for an error. Every rank must be given the same errors."""
        endings = self._endings
        seen = [setup_observation(rule, advice, "train") for rule, advice in rulings if rule.name not in self._ignored]
        if any(one.is_error for one in seen) and self._mode != "warn":
            endings.add(seen)
            if has_progress and (checkpoint := self.save_checkpoint()):
                endings.report.notes.append(f"what it had learnt until then is in {checkpoint}")
            endings.stop(endings.report)
        if fresh := [one for one in seen if (one.rule, one.split) not in self._warned]:
            self.warn(fresh, 0)
            endings.save(endings.report)

    def skips_of_step(self, notes: Sequence[BatchNote], reason: str) -> list[Skip]:
        """Return a skip for each row that any rank has in the current step. Every rank must call this."""
        step, rank = self._recorder.step, self._ranks.rank
        own = [Skip("train", row, reason, step, note.epoch, rank) for note in notes for row in note.ids or ()]
        return [skip for part in self._ranks.gather(own) for skip in part]

    def _led_back(self, skips: Sequence[Skip]) -> list[Skip]:
        theirs, is_converted = self._unwanted.source_rows, bool(skips and current_launch())
        return [skip._replace(source_rows=theirs(skip.split, skip.row), unnumbered=is_converted) for skip in skips]

    def _placed(self, skips: Sequence[Skip]) -> list[Skip]:
        """Give skips of one split their lines. Training waits for this, so all searches share one allowance of time."""
        split, started = skips[0].split, time.monotonic()
        is_streamed = is_stream(self._endings.datasets.get(split))
        known = {} if is_streamed else self._places  # A position in a stream may hold another row each time.
        keys = {skip.row: (split, skip.row, *(skip.source_rows or ())) for skip in skips}
        new = [skip for skip in skips if keys[skip.row] not in known and (skip.content or not is_streamed)]
        if new and self._seconds_to_search > 0:
            with survived("the lines of skipped rows could not be looked for"):
                contents = {skip.row: skip.content for skip in new if skip.content}
                found = self._endings.placer(split).whole_rows({skip.row: skip.source_rows for skip in new}, contents)
                known |= {keys[skip.row]: found.get(skip.row, []) for skip in new}
            self._seconds_to_search -= time.monotonic() - started
        return [skip.at(known.get(keys[skip.row], [])) for skip in skips]

    def has_room_for(self, skips: Sequence[Skip]) -> bool:
        """Return whether these skips stay within the limit. One rank decides, since each sees its share of a stream."""
        return self._ranks.gather(self.skips.count_with(self._led_back(skips)) <= self.skips.limit)[0]

    def has_room_for_update(self, skips: Sequence[Skip]) -> bool:
        return self._ranks.gather(self.skips.has_room_for_update(self._led_back(skips)))[0]

    def drop_update(self, skips: Sequence[Skip], reason: str) -> None:
        """Log an update that is dropped although its rows may be sound."""
        self.skips.add_update(skips := self._led_back(skips), writes=self._ranks.leads)
        self._mark(skips, reason, update=True)
        if self._ranks.leads:
            where = f"; its rows are in {self.skips.path}" if skips else ""
            log.warning("dropped the update of step %d (%s)%s", self._recorder.step, reason, where)

    def _mark(self, skips: Sequence[Skip], reason: str, *, update: bool) -> None:
        rows = sorted({row for skip in skips for row in skip.source_rows or [skip.row]})
        self._recorder.append(formats.SKIPS, formats.Skipped(self._recorder.step, rows, reason, update))

    def skip(self, skips: Sequence[Skip], *, update: bool = False) -> None:
        """Log the skips, or stop if they are too many. `update` says that they are a whole step's, which is dropped."""
        skips = self._led_back(skips)
        if skips and not self.has_room_for(skips):
            diagnosis = Diagnosis(
                verdict="bad-setup",
                split=skips[0].split,
                suspects=sorted({skip.row for skip in skips}),
                step=self._recorder.step,
                cause=self._too_many(self.skips.count_with(skips)),
                evidence=[f"the rows skipped so far are in {self.skips.path}"],
                next="hf-sentinel preflight DATASET --model MODEL",
                checkpoint=self.save_checkpoint(),
            )
            self._endings.stop(self._endings.with_warnings(self._endings.report_of([], diagnosis)))
        self.skips.add(self._placed(skips) if skips and self._ranks.leads else skips, writes=self._ranks.leads)
        if skips and skips[0].split == "train":
            self._mark(skips, listed(sorted({skip.reason for skip in skips})), update=update)
