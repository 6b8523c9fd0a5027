"""A slice of benchmarks/fault_matrix.py."""

import pytest

from benchmarks.fault_matrix import Case, judge


@pytest.mark.parametrize("seed", range(8))
def test_a_planted_fault_is_named_exactly(seed):
    assert judge(Case.of(seed))[0] == "named exactly"


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_run_is_unchanged(seed):
    assert judge(Case.of(seed, healthy=True))[0] == "unchanged"


def test_a_failure_that_is_no_rows_fault_blames_none():
    assert judge(Case.without_a_row(6))[0] == "named exactly"


@pytest.mark.slow
def test_an_error_in_a_loader_worker_at_the_first_step_is_traced():
    arguments = {"per_device_train_batch_size": 8, "dataloader_num_workers": 2, "seed": 177}
    assert judge(Case("bert", "null", [19], "guard", 1, arguments))[0] == "named exactly"
