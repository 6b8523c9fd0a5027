"""Lays out the rows of a recorded step, and those behind a run's spikes, in the user's own numbers."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.placing import Placer
from hf_sentinel.checking.roles import roles_of
from hf_sentinel.contract import Contract
from hf_sentinel.data.objects import whole_row
from hf_sentinel.diagnosis.blamed_rows import by_column
from hf_sentinel.diagnosis.spikes.answers import Culprit, stored_answer
from hf_sentinel.diagnosis.spikes.findings import RULE, what_happened
from hf_sentinel.diagnosis.spikes.step import segments
from hf_sentinel.diagnosis.without_replay import recorded_rows
from hf_sentinel.messages import InputError, counted, listed
from hf_sentinel.recording.lineage import Stretch, history, lineage
from hf_sentinel.recording.sources import row_maps_of
from hf_sentinel.recording.spike_record import SpikeRecord
from hf_sentinel.report import Example
from hf_sentinel.report.tokens import RowFault, RowView
from hf_sentinel.rows.row_map import RowMap
from hf_sentinel.show.row_view import row_grids


class RecordedStep:
    def __init__(self, stretch: Stretch, step: int) -> None:
        self._stretch, self._records, self.step = stretch, stretch.records, step
        self._row_map = row_maps_of(self._records[0]).get("train", RowMap())
        self._spike = next((spike for spike in stretch.spikes if spike.step == step), None)
        self._answer = stored_answer(stretch, step)
        values: tuple[float | None, float | None] = history([stretch]).get(step) or (None, None)
        self.loss, self.gradient_norm = values
        if self._records[0].history.get(step, values)[0] is None:  # Releases before 0.3.0 recorded only the norm.
            self.loss = None
        self._is_converted = self._records[0].meta.launch is not None
        self.excerpts = self._records[0].meta.excerpts

    @classmethod
    def of(cls, attempt: Path, step: int) -> "RecordedStep":
        """Find a step in an attempt or, if a resumed run did not repeat it, in an earlier attempt."""
        known: set[int] = set()
        for stretch in reversed(lineage(attempt)):
            steps = {one for record in stretch.records for one in (*record.steps, *record.spikes)}
            if step in steps and step <= stretch.last_step:
                return cls(stretch, step)
            known |= {one for one in steps if one <= stretch.last_step}
        earlier = f"{attempt.name} began no step. For an earlier run, name its folder in {attempt.parent}."
        held = f"It holds steps {min(known):,} to {max(known):,}." if known else earlier
        raise InputError(f"step {step:,} is not in the record. {held}")

    @cached_property
    def _numbers(self) -> list[int]:
        """Return the step's rows as the trainer numbers them."""
        recorded = [row for record in self._records for row in record.steps.get(self.step, ([], 0))[0]]
        return list(dict.fromkeys(recorded or (self._spike.rows if self._spike else [])))

    @cached_property
    def _contents(self) -> dict[int, object]:
        records = [*self._records, SpikeRecord(self._records[0].path, self.step)]
        batches = [batch for record in records for batch in record.batches.values()]
        own = [batch for batch in batches if (batch.step, batch.split) == (self.step, "train")]
        return {row: content for batch in own for row, content in zip(batch.ids or (), recorded_rows(batch))}

    @property
    def notes(self) -> list[str]:
        notes = [f"a spike: {what_happened(self._spike)}"] if self._spike else []
        skips = [skip for skip in self._stretch.skips if skip.step == self.step and skip.reason != RULE]
        notes += [f"{counted(len(skip.rows), 'row')} skipped ({skip.reason}): {skip.rows}" for skip in skips]
        if not self._numbers:
            notes.append("the loader did not tell the rows of this step")
        elif self._row_map.lost and not self._is_converted:
            notes.append(f"these numbers are not those of your dataset, as {self._row_map.lost}")
        elif not self._contents and self._row_map.given is None:
            notes.append("their content is no longer in the record; see it with: hf-sentinel show DATASET ROW")
        return notes

    def rows(self, *, tokens: bool) -> list[RowView]:
        """Lay out each row with a line of its text or, with `tokens`, in full. A proven row is always in full."""
        culprits = {(one.piece.number, one.piece.source): one for one in self._answer.culprits} if self._answer else {}
        views = []
        for number in self._numbers:
            content = self._contents.get(number)
            owners, spans = self._row_map.owners(number) or [number], segments(self._row_map, number, content)
            for place, owner in enumerate(owners):
                part = _sliced(content, spans[place]) if spans else content if len(owners) == 1 else None
                culprit = culprits.get((number, owner)) or culprits.get((number, None))
                views.append(self._view(owner, part, culprit, tokens))
        if self._is_converted:
            return self._by_lines(views)
        lines = self._row_map.lines({view.row for view in views}) if not self._row_map.lost else {}
        for view in views:
            view.source = lines.get(view.row)
        return views

    def _by_lines(self, views: list[RowView]) -> list[RowView]:
        """Name the rows of a framework's dataset by their lines alone."""
        contents = {number: by_column(content) for number, content in self._contents.items() if content is not None}
        placer = Placer(self._row_map, lambda _: contents, self._records[0].vocabulary)
        places = placer.whole_rows({view.row: [view.row] for view in views})
        for view in views:
            view.unnumbered, view.source = True, listed(places.get(view.row, ())) or None
        return views

    def _view(self, row: int, content: object, culprit: Culprit | None, tokens: bool) -> RowView:
        view, record = RowView(split="train", row=row), {} if content is None else by_column(content)
        given = None if self._row_map.lost else whole_row(self._row_map.given, row)
        describer = Describer(self._records[0].vocabulary, self._records[0].meta.id_column, False)
        example = describer.fill(Example(row=row), given or record, None, None)
        view.values = example.ids | ({"text": example.excerpt} if example.excerpt else {})
        if (tokens or culprit) and record:
            contract = self._records[0].contract or Contract()
            roles = roles_of(list(record), chosen={}, extra=contract.depths)
            view.grids = row_grids(record, roles, contract, self._records[0].vocabulary, [])
        if culprit:
            marked = [grid for grid in view.grids if grid.columns[0] == culprit.column]
            for grid in marked:
                grid.faults.update(culprit.heavy_tokens)
            detail = f"it caused the spike at step {self.step}" + "; the marked tokens carry its loss" * bool(marked)
            view.faults.append(RowFault(rule=RULE, severity="warning", column=None, position=None, detail=detail))
        return view


def _sliced(pack: object, span: tuple[int, int]) -> dict[str, object]:
    assert isinstance(pack, Mapping)
    return {name: values[slice(*span)] for name, values in pack.items() if name != "seq_lengths"}


def rows_behind_spikes(attempt: Path) -> list[RowView]:
    """Lay out, token by token, the rows that a replay has proven to be behind a spike."""
    answered = [(one, spike.step) for one in lineage(attempt) for spike in one.spikes if stored_answer(one, spike.step)]
    return [
        view for stretch, step in answered for view in RecordedStep(stretch, step).rows(tokens=False) if view.faults
    ]
