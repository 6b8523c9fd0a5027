"""The vectorised rules against a plain reference."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_sentinel import preflight
from hf_sentinel.checking.checker import Checker
from hf_sentinel.contract import Contract, Length, Range
from hf_sentinel.data.ragged import all_within
from hf_sentinel.rules import select

VOCAB, LIMIT = 10, 5


@st.composite
def rows(draw):
    length = draw(st.integers(0, 7))

    def column(values):
        size = draw(st.sampled_from([length] * 8 + [length + 1]))
        cells = st.lists(st.sampled_from(values * 20 + [None]), min_size=size, max_size=size)
        return draw(st.one_of(*[cells] * 9, st.none()))

    return {
        "input_ids": column([3, 4, 0, 9, 10, -1]),
        "attention_mask": column([1, 1, 1, 0, 0, 2]),
        "labels": column([3, 9, -100, -100, 10, -1]),
    }


def reference(row):
    """The rules that a row breaks, one value at a time."""
    ids, mask, labels = row.values()
    if any(column is None or None in column for column in row.values()):
        return {"null-value"}
    if not ids:
        return {"empty-row"}
    bad_id = [not 0 <= token < VOCAB for token in ids]
    copied = (
        [bad and token == label for bad, token, label in zip(bad_id, ids, labels)]
        if len(ids) == len(labels)
        else [False] * len(labels)
    )
    binary = set(mask) <= {0, 1}
    broken = {
        "token-out-of-vocab": any(bad_id),
        "label-out-of-range": any(
            not 0 <= label < VOCAB and label != -100 and not copy for label, copy in zip(labels, copied)
        ),
        "sequence-too-long": len(ids) > LIMIT,
        "length-mismatch": len(mask) != len(ids) or len(labels) != len(ids),
        "mask-not-binary": not binary,
        "mask-all-zero": bool(mask) and not any(mask),
        "mask-has-holes": binary and "0" in "".join(map(str, mask)).strip("0"),
    }
    padded_label = any(not seen and label != -100 for seen, label in zip(mask, labels))
    explained = any(broken[rule] for rule in broken if rule not in ("sequence-too-long", "mask-not-binary"))
    return {rule for rule, is_broken in broken.items() if is_broken} | (
        {"padding-in-labels"} if padded_label and not explained else set()
    )


@given(
    st.lists(rows(), min_size=2, max_size=20),
    st.integers(1, 7),
    st.integers(0, 1),
    st.sampled_from([pa.list_, pa.large_list]),
    st.sampled_from([pa.int8(), pa.int32(), pa.int64()]),
)
def test_the_rules_equal_the_reference_under_any_chunking_slicing_and_nulls(some, chunk, start, kind, width):
    table = pa.Table.from_pylist(some, pa.schema([(name, kind(width)) for name in some[0]]))
    table = pa.Table.from_batches(table.to_batches(chunk)).slice(start)
    ignored = ["no-supervised-token", "mixed-padding-sides"]
    for dataset in (table, some[start:]):
        found = [set() for _ in some[start:]]
        for finding in preflight(
            dataset, task="causal-lm", vocab_size=VOCAB, max_length=LIMIT, ignore=ignored
        ).findings:
            for row in finding.rows:
                found[row].add(finding.rule)
        assert found == [reference(row) for row in some[start:]]


def batches(values):
    cells = st.lists(st.sampled_from(values), min_size=6, max_size=6)
    return cells.map(lambda flat: np.reshape(flat, (2, 3)))


@given(
    st.fixed_dictionaries(
        {
            "input_ids": batches([0, 9] * 15 + [10, -1, -100]),
            "token_type_ids": batches([0, 1] * 15 + [2, -1]),
            "labels": batches([0, 9, -100] * 5 + [10, -1, -101, 255]),
        }
    ),
    st.sampled_from([(), (-100,), (-100, -1), (255,)]),
    st.sampled_from([2, 3]),
)
def test_the_guard_judges_a_batch_alike_whether_or_not_its_shapes_have_passed_before(batch, allowed, limit):
    ranges = {
        "input_ids": Range(high=VOCAB, source=""),
        "token_type_ids": Range(high=2, source=""),
        "labels": Range(high=VOCAB, allowed=allowed, source=""),
    }
    contract = Contract(ranges=ranges, lengths={"input_ids": Length(limit=limit, counts="unpadded", pad=0, source="")})
    fresh, used = Checker(select(), contract), Checker(select(), contract)
    assert not used.errors({name: np.zeros_like(array) for name, array in batch.items()}, True)
    first, later = (
        [(found.rule.name, found.column, found.hit.rows.tolist()) for found in checker.errors(batch, True)]
        for checker in (fresh, used)
    )
    assert first == later
    assert used.clears({name: torch.from_numpy(array) for name, array in batch.items()}, True) <= (not first)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_known_layout_is_cleared_unless_a_value_is_not_finite(dtype):
    checker, sound = Checker(select(), Contract()), torch.full((3, 700), 500, dtype=dtype)
    assert not checker.errors({"pixel_values": sound}, True) and checker.clears({"pixel_values": sound}, True)
    for value, place in itertools.product((torch.nan, torch.inf, -torch.inf), (0, 1001, 2099)):
        batch = {"pixel_values": sound.clone()}
        batch["pixel_values"].view(-1)[place] = value
        assert [found.hit.rows.tolist() for found in checker.errors(batch, True)] == [[place // 700]]
    assert not checker.errors({"pixel_values": torch.full_like(sound, torch.finfo(dtype).max)}, True)


def test_a_range_check_clears_any_padding_and_no_value_beside_it():
    values = [-(2**31), -101, -100, -99, -1, 0, 9, 10]
    for cells, low, dtype in itertools.product(itertools.product(values, repeat=3), (0, 1), (np.int64, np.int32)):
        expected = all(low <= cell < VOCAB or cell == -100 for cell in cells)
        assert all_within(np.array([cells, cells], dtype).T, low, VOCAB, (-100,)) == expected
