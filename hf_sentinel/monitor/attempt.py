"""One watched attempt at a run, whatever loop drives it: its preflight, its taps and its record."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from hf_sentinel.contract.live import LiveModel
from hf_sentinel.data.objects import is_stream
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.diagnosis import convictions
from hf_sentinel.diagnosis.blamed_rows import BlamedRows
from hf_sentinel.doctor import libraries
from hf_sentinel.frameworks import current_launch
from hf_sentinel.guard.rereading import moves_rows
from hf_sentinel.loading.loader import MAY_BE_MENDED
from hf_sentinel.messages import log, survived, warn_of_fault
from hf_sentinel.monitor.admission import Admission
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.decisions import Decisions
from hf_sentinel.monitor.endings import Endings
from hf_sentinel.monitor.first_checks import FirstChecks
from hf_sentinel.monitor.in_place import LiveEvidence
from hf_sentinel.monitor.indices import BeyondTable, CheckedIndices
from hf_sentinel.monitor.loaders.fetching import Noting
from hf_sentinel.monitor.loaders.iterators import watch_new_iterators
from hf_sentinel.monitor.loaders.tap import UNSEEN_LOADER, UNTOLD, Tap
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.replay_kit import ReplayKit
from hf_sentinel.monitor.skipping import SkipLog
from hf_sentinel.monitor.unwanted import Unwanted
from hf_sentinel.patches import Patches
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import formats, sources
from hf_sentinel.recording.codec import BatchEncoder
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.recording.site import Site
from hf_sentinel.report.fixes import option
from hf_sentinel.rows.row_map import RowMap
from hf_sentinel.trainers import restore
from hf_sentinel.trainers.loop import PlainLoop
from hf_sentinel.trainers.stock import StockTrainer

T = TypeVar("T")
_BATCHES_BEYOND_A_STEP = 4
_TIME_TO_MEASURE = 300
"""A rank that works alone keeps the others waiting in the job's own collectives, so their timeout must allow it."""


class Supervisor(NamedTuple):
    """What `hf-sentinel run` has to say to an attempt, and wants to be told."""

    name: str
    command: list[str]
    register: Callable[[Path], dict[str, dict[int, str]]]
    """Tells the supervisor the attempt's folder, and returns the rows that it has set aside."""
    leave_the_report: Callable[[str], bool]
    """Is given the name of an attempt that fails, and returns whether the supervisor will print its report."""


class Attempt:
    def __init__(
        self,
        config: Config,
        adapter: StockTrainer | PlainLoop,
        datasets: Mapping[str, object],
        site: Site,
        supervisor: Supervisor | None,
        *,
        accumulation: int,
        keeps_model: bool,
        **facts: object,
    ) -> None:
        """`keeps_model` is true for one rank of each machine. `facts` are further fields of the record's `Meta`."""
        self.config, self._adapter, self._datasets, self._keeps_model = config, adapter, datasets, keeps_model
        self.row_count = _row_count(datasets)
        self.ranks = ranks = Ranks.announced()
        name = ranks.agree("attempt", RunFolder.new_attempt_name())
        self.recorder = recorder = Recorder(site, name, ranks.rank, config.record_bytes)
        recorder.open(
            ranks=ranks.size,
            dataset=adapter.name,
            train_rows=self.row_count,
            libraries=libraries.loaded(),
            id_column=config.id_column,
            excerpts=config.excerpts,
            supervisor=supervisor and supervisor.name,
            **facts,
        )
        recorder.join(ranks)
        self._model = LiveModel(adapter, restore)
        # The ring must hold two optimizer steps, since an assert surfaces late.
        self._budget = recorder.capacity // (2 * (accumulation + _BATCHES_BEYOND_A_STEP))
        self._encoder, self._keeps_batches = BatchEncoder(), config.record == "batches"
        self._numbered, self._begun, self._checked = 0, False, False
        self._followed: set[str] = set()
        self._moves_rows: dict[str, bool] = {}
        self.row_maps = {name: adapter.row_map(dataset) for name, dataset in datasets.items()}
        self.taps: dict[str, Tap] = {}
        self._loader_patches = Patches()
        self.on_fetch: Callable[[list[int] | None], None] = functools.partial(recorder.mark, "data")
        set_aside = {}
        with survived("the supervisor's plan could not be read"):
            recorder.command(supervisor.command if supervisor else None)
            set_aside = supervisor.register(recorder.attempt) if supervisor else {}
        self.unwanted = Unwanted(self.row_maps, set_aside)
        self.admission = admission = Admission(
            config,
            adapter,
            self._model,
            datasets,
            recorder,
            unwanted=self.unwanted,
            several_ranks=ranks.size > 1,
        )
        kept = 2 * accumulation + _BATCHES_BEYOND_A_STEP
        self.live = LiveEvidence(adapter, self._model, recorder, ranks, self.taps, kept)
        self.endings = Endings(
            config,
            recorder,
            ranks,
            datasets,
            name=adapter.name,
            row_maps=self.row_maps,
            live=self.live,
            contract=lambda: admission.guard.checker.contract if admission.guard else None,
            vocabulary=None if self._model.tokenizer is None else Vocabulary.of(self._model.tokenizer),
            leave_the_report=lambda: bool(supervisor and supervisor.leave_the_report(name)),
        )
        self.kit = ReplayKit(config, adapter, self._model, recorder, ranks, self.endings.datasets, self._budget // 2)
        skips = SkipLog(recorder.folder.path / "skipped.jsonl", config.max_skipped, self.row_count)
        self.decisions = Decisions(config, recorder, ranks, self.endings, skips, self.unwanted)
        self.checks = FirstChecks(
            config, adapter, self._model, datasets, ranks, admission, self.decisions, self.endings
        )
        if not (site.passing or supervisor):
            self.endings.mention_last_death()

    def tap_on(self, loader: object, split: str) -> Tap:
        """Return the split's tap, made anew if its loader is new. Only workers that start later get our hooks."""
        if not self.taps:
            watch_new_iterators(self._noting_for, self._loader_patches)
        tap = self.taps.pop(split, None)
        if tap is None or tap.outer is not loader:
            try:
                tap = Tap(loader, split, self._datasets.get(split), self, self._noting(split), self.ranks.size)
            except Exception as error:
                warn_of_fault("this loader cannot be watched, so its batches get no row numbers", error)
                tap = Tap(UNSEEN_LOADER, split, None, self, self._noting(split), self.ranks.size)
                tap.outer = loader
        self.taps[split] = tap
        return tap

    def _noting_for(self, loader: object) -> Noting | None:
        """Find the latest tap by the loader's dataset, since a resumed run builds another loader over the same one."""
        dataset = getattr(loader, "dataset", self)
        return next((tap.noting for tap in reversed(self.taps.values()) if tap.dataset is dataset), None)

    def close(self) -> None:
        """Drop the taps, which hold the loaders and their workers, and which refer back to this attempt."""
        self._loader_patches.undo()
        self.taps.clear()
        self.live.forget()

    def begin(self, tap: Tap, *, planned_batches: int | None = None, mends: bool = False) -> None:
        """Call before each pass over a loader, on every rank. Raises `SentinelError` if the run must not start.

        `mends` says that the code which reads the loader may change its batches.
        """
        self.recorder.listen_for_signals()
        self.kit.note_collator(tap.split, getattr(tap.loader, "collate_fn", None))
        self.admission.begin_pass(tap.split)
        tap.noting = self._noting(tap.split)  # An encoder that has met heavy rows leaves floats out from then on.
        if tap.sees_rows and not tap.streamed and tap.split not in self._moves_rows:
            self._moves_rows[tap.split] = moves_rows(tap.loader)
        if self._moves_rows.get(tap.split) and not tap.streamed:
            tap.distrust_row_numbers()
        if tap.numbers_lost and tap.split == "train":
            self.endings.numbers_are_the_loaders()
        if tap.split not in self._followed:
            self._follow_rows(tap)
        preflight = self.config.preflight and tap.split == "train" and not self._checked
        if self._begun and not preflight:
            return
        feeds = self.checks.feeds(tap, planned_batches)
        if mends:
            feeds[tap.split].doubt = MAY_BE_MENDED
        for feed in feeds.values() if self.config.on_bad_row == "skip" else ():
            if is_stream(feed.given):  # A position may hold another row in each epoch, so none is set aside.
                feed.doubt = feed.doubt or "the guard will skip such rows as they come"
        if not self._begun:
            self._begun = True
            self.recorder.join(self.ranks)
            if not self.ranks.connected and self.ranks.timeout < _TIME_TO_MEASURE:
                self.admission.stop_guarding()
                self._checked = True
                return
            with survived("a crash could not be replayed"):
                self.ranks.each(lambda: self.kit.keep(feeds) if self._keeps_model else None)
        if preflight:
            self._checked = True
            self.checks.preflight(tap, feeds)

    def _follow_rows(self, tap: Tap) -> None:
        """Settle how a split's rows are numbered and which are left out. This runs once, when its loader is known."""
        self._followed.add(tap.split)
        if tap.numbers_lost and tap.split in self.row_maps:
            self.row_maps[tap.split] = self.row_maps[tap.split].behind_own_loader()
        if self.config.skip_rows and tap.split == "train":
            self.unwanted.request(self.config.skip_rows, obstacle=tap.why_unnumbered, length=self.row_count)
        if self.config.on_bad_row == "skip" and tap.split != "test" and not tap.sees_rows and self.ranks.leads:
            skip = option("on_bad_row", "skip")
            log.warning('%s cannot be followed in "%s", as %s; a bad row stops the run', skip, tap.split, UNTOLD)
        with survived("rows that an earlier attempt has blamed may not be skipped"):
            if self.config.on_bad_row == "skip" and tap.split != "test":
                self._recall_convictions(tap)
        with survived("`hf-sentinel diagnose` will not know your own row numbers"):
            if self._keeps_model and self.recorder.working and (tap.numbers_lost or len(self._followed) == 1):
                self.row_maps |= {name: one.with_files() for name, one in self.row_maps.items()}
                self.recorder.write(formats.SOURCES, sources.encoded(self.row_maps))

    def _recall_convictions(self, tap: Tap) -> None:
        for known in convictions.stored(self.recorder.folder.path, tap.split):
            if tap.streamed:
                self.unwanted.await_in_stream(known)
            else:
                self.unwanted.convict(known, BlamedRows(self.endings.datasets).read(tap.split, known.rows))

    def source_rows(self, rows: Sequence[int]) -> list[int] | None:
        """Return the user's rows that went into these training rows, or None if the way back is lost."""
        owners = None if current_launch() else self.row_maps.get("train", RowMap()).owners(*rows)
        return owners and list(dict.fromkeys(owners))

    def _noting(self, split: str) -> Noting:
        skips = self.config.on_bad_row == "skip"
        return Noting(self.kit.row_encoder(split), reads_on=skips, skips_in_streams=skips and split != "test")

    def replaces(self, split: str) -> bool:
        return self.config.on_bad_row == "skip" or self.unwanted.has_any(split)

    def admit(self, tap: Tap, note: BatchNote) -> bool:
        kept = self.admission.admit(tap, note)
        if note.skipped and not (kept and tap.in_order):  # The batch may never reach a step, which would log it.
            self.decisions.left_out.append(BatchNote(skipped=note.skipped, epoch=note.epoch))
            note.skipped = None
        if kept and tap.in_order and not note.failed:
            self._measure(note)
            self.checks.search_stream(tap, note)
        return kept

    def judge(self, tap: Tap, note: BatchNote) -> None:
        if tap.split == "train" and self.config.skip_rows and not tap.has_seen_rows:
            self.unwanted.request(self.config.skip_rows, obstacle=UNTOLD, length=None)
        self.admission.judge_at_step(tap, note)
        self._measure(note)
        self.checks.search_stream(tap, note)

    def _measure(self, note: BatchNote) -> None:
        """Take from the batch what the record and the watch for spikes need, while it is on the host."""
        if self._keeps_batches and self.recorder.working:
            note.collated, note.exact = self._encoder.batch(note.batch, self._budget - len(note.rows or b""))
        note.count_labels()

    def on_failed_fetch(self, tap: Tap, note: BatchNote) -> None:
        """Record the rows of a failed fetch, unless a stream failed on no file, since its source may be at fault."""
        if tap.streamed and note.failed == "dataset" and note.file is None:
            return
        with survived("the rows of the failed batch were not recorded"):
            if not self.replaces(tap.split):
                self.admission.admit(tap, note)
            self.recorder.batch(*self.numbered([note], tap.split))
            self.recorder.mark("data")

    def enter_alone(self, tap: Tap, batch: object) -> list[BatchNote]:
        """Record a batch, unless its accumulation window has recorded it, and stop here if it is bad."""
        notes = tap.take([batch])
        for entry in self.numbered([note for note in notes if not note.number], tap.split):
            self.recorder.batch(entry)
            self.recorder.batch_number = entry.number
        self.decisions.settle(notes, tap)
        return notes

    def run_pass(self, step: Callable[[object], T], inputs: object, note: BatchNote, tap: Tap) -> T:
        """Run training's own pass over a batch. If the guard has a doubt, stop short of a kernel that would assert."""
        while note.doubts and self.config.on_bad_row != "warn":
            try:
                with CheckedIndices():
                    result = step(inputs)
            except BeyondTable as stopped:
                if not self.stop_or_skip(stopped, note, tap):
                    raise
                inputs = note.batch
            else:
                self.admission.let_through(note)
                return result
        return step(inputs)

    def stop_or_skip(self, stopped: BeyondTable, note: BatchNote, tap: Tap, *, can_repeat: bool = True) -> bool:
        """Deal with a pass that met a bad index. Return whether the batch has lost its bad rows and is to run again."""
        # Other ranks are in the middle of their own pass, and cannot be asked.
        may_skip = can_repeat and self.ranks.size == 1 and tap.split == "train"
        if not self.admission.convict(tap, note, stopped, may_skip=may_skip):
            return False
        self.ranks.disband()
        self.decisions.settle([note], tap)
        if note.true_labels is not None:
            note.batch["labels"] = note.true_labels
        return True

    def numbered(self, notes: Sequence[BatchNote], split: str) -> list[RecordedBatch]:
        """Give the notes the next batch numbers, and return their batches as the record stores them."""
        for note in notes:
            note.number = self._numbered = self._numbered + 1
            self.decisions.skips.rows_seen += note.size
        self.live.notes = notes or self.live.notes
        return [self._as_recorded(note, split) for note in notes]

    def recorded_anew(self, notes: Sequence[BatchNote]) -> list[RecordedBatch]:
        """Return training batches that have lost rows since they were recorded, under the numbers that they have."""
        for note in notes:
            self._measure(note)
        return [self._as_recorded(note, "train") for note in notes]

    def _as_recorded(self, it: BatchNote, split: str) -> RecordedBatch:
        rows, file = it.rows, it.file
        if not self._keeps_batches:
            self.live.unrecorded.append((it.number, rows))
            rows, file = None, file and ""
        return RecordedBatch(
            it.number, self.recorder.step, split, it.epoch, it.ids, rows, it.collated, it.exact,
            it.failed, it.unreadable, it.weightless, file,
        )  # fmt: skip


def _row_count(datasets: Mapping[str, object]) -> int | None:
    """Return the length of the training split, or else of the first split, if it is known."""
    with suppress(TypeError):
        return len(datasets.get("train", next(iter(datasets.values()), ()))) or None  # type: ignore[arg-type]
    return None
