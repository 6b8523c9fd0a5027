"""A scan of sound rows keeps none of its pieces, and reads wide integers exactly."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

from hf_sentinel import preflight
from hf_sentinel.api import plan_scan
from hf_sentinel.data import arrow
from hf_sentinel.preflighting.one_split import scan_split
from hf_sentinel.preflighting.options import Options


def test_pieces_whose_longest_rows_differ_are_not_kept(monkeypatch):
    batches = [pa.record_batch({"input_ids": [[5] * length, [6] * 9]}) for length in range(17, 61, 2)]
    records, piece_of = [], arrow.piece_of

    def noted(batches, columns, record):
        records.append(weakref.ref(record))
        return piece_of(batches, columns, record)

    monkeypatch.setattr(arrow, "PIECE_BYTES", 500)
    plan = plan_scan(pa.Table.from_batches(batches), Options())
    monkeypatch.setattr(arrow, "piece_of", noted)
    totals = scan_split(plan, "train", float("inf"))
    gc.collect()
    assert len(totals.tallies) > 10 and len(records) > 10 and not any(record() for record in records)


@pytest.mark.parametrize("label", [100, -1, -101, 2**31, 2**32 + 5, 2**32 - 100, -(2**32) + 5, -(2**63)])
def test_a_label_is_judged_by_all_of_its_64_bits_in_a_large_piece(label):
    ids = np.random.default_rng(0).integers(4, 100, (600, 250))
    labels = np.where(np.arange(250) < 9, -100, ids)
    labels[590, 200] = label
    table = pa.table({"input_ids": list(ids), "labels": list(labels)})
    [error] = preflight(table, vocab_size=100, task="causal-lm").errors
    assert (error.rule, error.rows) == ("label-out-of-range", [590])
