"""What happens to each batch on the host: it is let through, marked to stop the run, or collated again."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from hf_sentinel.checking.checker import Checker
from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.roles import as_stored
from hf_sentinel.contract.live import LiveModel
from hf_sentinel.data.objects import portable, stored_split, whole_row
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.guard.doubts import settled
from hf_sentinel.guard.judging import Guard, Judgement
from hf_sentinel.guard.rereading import fails_by_chance
from hf_sentinel.guard.tracing import trace
from hf_sentinel.hosts.throwaway import Unchecked
from hf_sentinel.loading.feed import Feed, RowsAlone
from hf_sentinel.loading.loader import Loading, Row
from hf_sentinel.messages import warn_of_fault
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.indices import BeyondTable
from hf_sentinel.monitor.loaders.tap import UNREADABLE, Tap
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.skipping import without
from hf_sentinel.monitor.unwanted import BY_REQUEST, Unwanted, not_left_out
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording import formats
from hf_sentinel.recording.codec import decode
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.replay.blame import Incident, blame_each
from hf_sentinel.replay.trial import Result
from hf_sentinel.trainers.protocol import Adapter

_FIRST_ROWS = range(8)


class Admission:
    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        model: LiveModel,
        datasets: Mapping[str, object],
        recorder: Recorder,
        *,
        unwanted: Unwanted,
        several_ranks: bool,
    ) -> None:
        self._config, self._model, self._datasets, self._recorder = config, model, datasets, recorder
        self._several_ranks, self._guarding = several_ranks, config.guard
        self._adapter, self._unwanted = adapter, unwanted
        self.guard: Guard | None = None
        """The guard is made from the first batch, unless the preflight or an earlier run has measured the model."""
        self._last_good: dict[str, BatchNote] = {}
        self._remeasured: dict[str, Checker | None] = {}

    def use(self, guard: Guard) -> None:
        self.guard = guard
        self._recorder.write(formats.CONTRACT, guard.checker.contract)

    def begin_pass(self, split: str) -> None:
        self._remeasured.pop(split, None)

    def stop_guarding(self) -> None:
        self._guarding = False

    def admit(self, tap: Tap, note: BatchNote) -> bool:
        """Judge a batch as it is made. Return false for an evaluation batch of which skipping leaves nothing."""
        if tap.streamed and note.failed == "dataset":  # The stream could not go on after its exception.
            note.unreadable = (note.ids or [])[-1:]
            return True
        try:
            bad, partly = self._unwanted.among(tap.split, note.ids or ())
            if tap.streamed:
                bad |= self._unwanted.recognised(tap.split, note.ids or (), note.rows)
            trimmed = self._trim(tap, note, partly) if partly else True
            bad |= {} if trimmed else partly
            faulty = not note.failed and self._is_faulty(note, tap)
            if bad or faulty or note.failed:
                # predict() owes one answer for each row, so it never skips.
                return self._deal_with(tap, note, bad, faulty=faulty, may_skip=tap.split != "test")
            if not note.doubts:
                self._last_good[tap.split] = note
        except Exception as error:
            self._give_up(error)
        return True

    def judge_at_step(self, tap: Tap, note: BatchNote) -> None:
        """Judge a batch that other code has had since it was collated, as it is now. It is never replaced."""
        note.observations = None
        try:
            if self._is_faulty(note, tap):
                self._deal_with(tap, note, {}, faulty=True, may_skip=False)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._guarding:
            warn_of_fault("the guard is off for the rest of this run; training goes on", error)
        self.stop_guarding()

    def convict(self, tap: Tap, note: BatchNote, stopped: BeyondTable, *, may_skip: bool) -> bool:
        """Deal with a doubted batch that its own pass has shown to be bad. Return whether that proves a doubt."""
        guard, doubts = self.guard, note.doubts or ()
        proof = guard and settled(doubts, stopped.index, stopped.value, stopped.size, guard.checker.contract)
        if not (guard and proof):
            return False
        self.guard = Guard([proof[0]], proof[1], guard.describer)
        try:
            note.skipped = None  # Earlier skips are already logged.
            self._deal_with(tap, note, {}, faulty=True, may_skip=may_skip)
        finally:
            self.guard = guard
        if note.skipped:
            note.doubts = self._judge(note.batch, tap).doubts
        return bool(note.observations or note.skipped)

    def let_through(self, note: BatchNote) -> None:
        if self.guard and note.doubts:
            self.guard.let_through(note.doubts)

    def _trim(self, tap: Tap, note: BatchNote, places: dict[int, str]) -> bool:
        """Collate the batch again, with these rows rid of their unwanted parts."""
        ids, rows = note.ids or [], self._rows_of(tap, note, set()) or []
        with suppress(LookupError, TypeError):
            for place in places:
                rows[place] = self._unwanted.trimmed(tap.split, ids[place], rows[place])
            if without(note, rows, set(), tap.loader.collate_fn, None, training=True, keep_size=False):
                note.note_rows(rows, tap.noting.encoder)
                note.skipped = {ids[place]: reason for place, reason in places.items()}
                return True
        return False

    def _inputs(self, batch: Batch) -> Batch:
        """Return the model's inputs, or the batch itself if making them fails, as it is about to in the step."""
        with suppress(Exception):
            return self._adapter.model_inputs(batch)
        return batch

    def _is_faulty(self, note: BatchNote, tap: Tap) -> bool:
        errors, note.doubts = self._judge(note.batch, tap)
        if errors and self._model.has_changed():  # By a callback, since it was measured.
            self.guard = None
            errors, note.doubts = self._judge(note.batch, tap)
        return bool(errors) and not (tap.split != "train" and self._passes_now(self._inputs(note.batch), tap.split))

    def _passes_now(self, batch: Batch, split: str) -> bool:
        """Return whether the model takes this evaluation batch now. It may have changed since it was measured."""
        if split not in self._remeasured:
            self._remeasured[split] = None
            with suppress(Exception):
                if self.guard and (contract := self._model.contract_if_taken(batch)):
                    self._remeasured[split] = Checker(self.guard.checker.rules, contract)
        return (checker := self._remeasured[split]) is not None and not checker.errors(batch, False)

    def _judge(self, batch: Batch, tap: Tap) -> Judgement:
        batch = self._inputs(batch) if self._guarding and self._adapter.traits.tokenizes_late else batch
        if self._guarding and self.guard is None and isinstance(batch, Mapping):
            contract, tokenizer = self._model.contract([batch]), self._model.tokenizer
            vocabulary = None if tokenizer is None else Vocabulary.of(tokenizer)
            describer = Describer(vocabulary, self._config.id_column, contract.predicts_tokens)
            self.use(Guard(self._config.options().rules, contract, describer, self._model.fails))
        return self.guard.judge(batch, tap.split == "train") if self._guarding and self.guard else Judgement([], [])

    def _deal_with(self, tap: Tap, note: BatchNote, bad: dict[int, str], *, faulty: bool, may_skip: bool) -> bool:
        skipping = self._config.on_bad_row == "skip" and may_skip
        if note.failed == "dataset":
            note.unreadable = self._unreadable(tap, note)
        seen = self._trace(tap, note) if faulty or (note.failed == "collator" and skipping) else []
        if skipping and note.ids:
            reasons = {row: one.rule for one in seen for row in one.rows}
            reasons |= dict.fromkeys(note.unreadable or (), UNREADABLE)
            bad = {place: reasons[row] for place, row in enumerate(note.ids) if row in reasons} | bad
        if bad and note.ids:
            contents = {row: content for one in seen if tap.streamed for row, content in one.contents.items()}
            note.skipped_contents = (note.skipped_contents or {}) | contents
            skipped = (note.skipped or {}) | {note.ids[place]: reason for place, reason in bad.items()}
            keep_size = self._several_ranks and (tap.per_step > 1 or tap.split != "train")
            keep_size |= self._adapter.traits.needs_whole_batches
            if len(bad) == len(note.ids) and not (tap.split == "train" or keep_size):
                note.skipped, note.rows, note.failed = skipped, None, ""
                return False
            if self._collate_without(tap, note, set(bad), keep_size):
                note.skipped = skipped
                if self._is_faulty(note, tap):  # One fault may have hidden another.
                    return self._deal_with(tap, note, {}, faulty=True, may_skip=may_skip)
                seen = []
            elif requested := [row for row, reason in skipped.items() if reason == BY_REQUEST]:
                seen = [*seen, not_left_out(requested)]
        if not note.failed and self._failed_by_chance(tap, note, seen):
            seen = [one.as_unsteady() for one in seen]
        note.observations = None if note.failed else seen
        return True

    def _failed_by_chance(self, tap: Tap, note: BatchNote, seen: list[Observation]) -> bool:
        named = {row for one in seen for row in one.rows}
        indices = [index for row, index in zip(note.ids or (), note.indices or ()) if row in named]
        if not (indices and self.guard) or stored_split(self._datasets.get(tap.split)) is not None:
            return False
        return fails_by_chance(self._feed(tap), self.guard, indices[0])

    def leave_out(self, tap: Tap, note: BatchNote, bad: set[int]) -> bool:
        """Take rows out of a batch that has reached its step. Return False if the rest cannot be collated."""
        if len(bad) == len(note.ids or ()):
            note.weightless, note.ids, note.size, note.rows, note.batch = True, [], 0, None, None
            return True
        return self._collate_without(tap, note, bad, keep_size=False)

    def _collate_without(self, tap: Tap, note: BatchNote, bad: set[int], keep_size: bool) -> bool:
        rows = self._rows_of(tap, note, bad)
        spare = self._spare(tap) if rows and len(bad) == len(rows) else None
        kept = rows and without(
            note, rows, bad, tap.loader.collate_fn, spare, training=tap.split == "train", keep_size=keep_size
        )
        if kept:
            note.note_rows(kept, tap.noting.encoder)
        return bool(kept)

    def _feed(self, tap: Tap) -> Feed:
        return Feed(
            name=tap.split,
            given=None,
            open=lambda: Loading.of(tap.loader, self._adapter.model_inputs),
            seconds=self._config.scan_seconds,
        )

    def _rows_of(self, tap: Tap, note: BatchNote, unwanted: set[int]) -> list[Row] | None:
        """Return the batch's rows as the collator was given them."""
        if note.failed == "dataset" and note.readable:
            return note.readable
        if note.rows and note.rows_exact:
            return decode(note.rows, tensors=True)
        wanted = [None if place in unwanted else index for place, index in enumerate(note.indices or ())]
        with suppress(Unchecked):
            return self._feed(tap).ahead(lambda it: [None if index is None else it.row(index) for index in wanted])
        return None

    def _unreadable(self, tap: Tap, note: BatchNote) -> list[int]:
        """Return the rows that cannot be read, provided that another can: a lost mount fails them all."""
        if any(row is not None for row in note.readable or ()):
            return [number for number, row in zip(note.ids or (), note.readable or ()) if row is None]
        runner = self._feed(tap).runner(lambda loading, trial: Result.of(loading.row(*trial.rows)))
        found = blame_each(Incident(note.indices or (), [[index] for index in _FIRST_ROWS[:3]]), runner)
        unreadable = found.failing if found.anything_passes and not found.obstacle else []
        return [row for row, index in zip(note.ids or (), note.indices or ()) if index in unreadable]

    def _trace(self, tap: Tap, note: BatchNote) -> list[Observation]:
        alone = self._taken_apart(tap, note)
        batch = note.error if note.failed else self._inputs(note.batch)
        if note.failed:  # The first batch may be the one that failed, and the model is not yet measured.
            self._judge(next((one for one in alone.batches if isinstance(one, Mapping)), None), tap)
        if not self.guard:
            return []
        dataset = None if tap.streamed or tap.numbers_lost else self._datasets.get(tap.split)
        whole = partial(whole_row, dataset)
        rows = alone.readable or None
        seen, numbers = list[Observation](), note.ids
        while True:
            found, places = trace(self.guard, batch, rows, numbers, alone.collate, split=tap.split, whole=whole)
            if not (note.failed and places and rows and numbers):
                return seen or found
            # The collator raises on the first fault that it meets, which may hide others.
            seen, kept = seen + found, [at for at, row in enumerate(rows) if at not in places and row is not None]
            rows, numbers = [rows[at] for at in kept], [numbers[at] for at in kept]
            if not (rows and isinstance(batch := alone.collate(rows), Exception)):
                return seen

    def _taken_apart(self, tap: Tap, note: BatchNote) -> RowsAlone:
        """Collate each row alone. If the collator cannot run in another process, use the rows as recorded."""
        recorded = decode(note.rows, tensors=True) if note.rows else []
        with suppress(Unchecked):
            if note.rows_exact or note.indices:
                return self._feed(tap).taken_apart(note.indices or (), recorded if note.rows_exact else None)
        rows = portable(recorded)
        return RowsAlone(
            rows, [as_stored([row], self.guard.checker.contract.depths if self.guard else ()) for row in rows]
        )

    def _spare(self, tap: Tap) -> Row | None:
        """Return a sound row, to stand in where a batch has none left."""
        if (last := self._last_good.get(tap.split)) and (rows := self._rows_of(tap, last, set())):
            return rows[0]
        with suppress(Unchecked):
            for index, batch in zip(
                _FIRST_ROWS, () if tap.streamed else self._feed(tap).taken_apart(_FIRST_ROWS).batches
            ):
                known_bad = self._unwanted.whole(tap.split, index)
                if not (known_bad or isinstance(batch, Exception) or any(self._judge(batch, tap))):
                    return self._feed(tap).ahead(lambda loading, index=index: loading.row(index))  # type: ignore[misc]
        return None
