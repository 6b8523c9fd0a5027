"""What an attempt keeps on disk so that a crash can be replayed: the capsule, sound rows and the first weights."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from hf_sentinel.contract.live import LiveModel
from hf_sentinel.data.columns import KNOWN_COLUMNS, LABEL_COLUMNS, PREFERENCE_COLUMNS
from hf_sentinel.data.vocabulary import serialised
from hf_sentinel.diagnosis.other_rows import pointers_to
from hf_sentinel.loading.feed import Feed
from hf_sentinel.loading.loader import Collator
from hf_sentinel.messages import log, survived
from hf_sentinel.monitor.config import Config
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import anchors, formats, trust
from hf_sentinel.recording.columns import ReadColumns
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.trainers.protocol import Adapter

_SPARE_BATCHES = 8


class ReplayKit:
    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        model: LiveModel,
        recorder: Recorder,
        ranks: Ranks,
        datasets: Mapping[str, object],
        row_bytes: int,
    ) -> None:
        """`row_bytes` is the most that the rows of one batch may take in the record."""
        self._config, self._adapter, self._model, self._recorder = config, adapter, model, recorder
        self._ranks, self._datasets, self._row_bytes, self._keeps_weights = ranks, datasets, row_bytes, True
        usual = {*KNOWN_COLUMNS, *LABEL_COLUMNS, *PREFERENCE_COLUMNS, config.id_column or ""}
        with suppress(TypeError, ValueError):  # A `forward` that is not Python's may have no signature.
            usual.update(model.arguments)
        self._columns = columns = defaultdict[str, ReadColumns](lambda: ReadColumns(usual))
        recorder.trim = lambda batch: columns[batch.split].trim(batch)

    def note_collator(self, split: str, collator: Collator | None) -> None:
        """Call on every rank before a split's first batch is recorded."""
        self._columns[split].open_collator = lambda: collator

    def row_encoder(self, split: str) -> RowEncoder:
        """Return a new encoder for the rows of one pass over a split."""
        columns = self._columns[split]
        return RowEncoder(self._row_bytes, columns.read, columns.unread)

    def pack_before_sharding(self) -> None:
        """Pack the model before it is sharded. Any other is packed at the first fetch, as a callback may resize it."""
        self._keeps_weights = False
        with survived("a crash could not be replayed"):
            _ = self._model.capsule

    def keep(self, feeds: Mapping[str, Feed]) -> None:
        recorder, capsule = self._recorder, self._model.capsule
        if recorder.is_first_on_its_disk:
            recorder.folder.prune()
        if self._ranks.rank == 0 and capsule.obstacle:
            log.warning(
                "a crash cannot be replayed in another process, as %s; rows in flight are still recorded",
                capsule.obstacle,
            )
        if capsule.obstacle or not (recorder.working and self._config.record == "batches"):
            return
        collators = [feed.packed_collator(self._adapter.shared()) for feed in feeds.values()]
        self._write(formats.CAPSULE, trust.signed(pickle.dumps(capsule.joined(collators))))
        if self._model.tokenizer is not None:  # So that `show` need not load the capsule.
            self._write(formats.VOCABULARY, serialised(self._model.tokenizer).encode())
        spares = [
            (name, sample.ids, sample.encoded)
            for name, feed in feeds.items()
            for sample in feed.look.first.samples[:_SPARE_BATCHES]
        ]
        for name, feed in feeds.items():
            self._columns[name].open_collator = self._columns[name].open_collator or feed.collator
        recorder.spares(
            [RecordedBatch(-1 - at, 0, name, 0, ids, rows, None) for at, (name, ids, rows) in enumerate(spares)]
        )
        if pointers := pointers_to(self._datasets):
            self._write(formats.DATASETS, pointers)
        if self._keeps_weights and recorder.working:
            anchors.save_initial(self._model.model, recorder.room)

    def _write(self, name: str, content: bytes) -> None:
        if self._recorder.room.allows(len(content)):
            self._recorder.write(name, content)
