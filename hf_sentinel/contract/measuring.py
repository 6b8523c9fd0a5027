"""Measures a whole contract on a hollow model. This runs in the probe process."""

from collections.abc import Callable, Sequence

import numpy as np

from hf_sentinel.contract import declared, features
from hf_sentinel.contract.baseline import Baselines, ProbeBatch
from hf_sentinel.contract.body import RememberedBody
from hf_sentinel.contract.ignored_class import measure_ignored_class
from hf_sentinel.contract.lengths import measure_aligned, measure_lengths
from hf_sentinel.contract.limits import Contract, Quirk
from hf_sentinel.contract.ranges import measure_ranges
from hf_sentinel.data.batches import is_array, twice
from hf_sentinel.data.columns import IGNORED, IMAGE_GRID
from hf_sentinel.messages import first_line
from hf_sentinel.probe.replica import Replica

_CLASSIFY_TEXT = ("sequence-classification", "regression", "multi-label-classification")


def measure(replica: Replica, samples: Sequence[ProbeBatch], has_own_code: bool = False) -> Contract:
    """Measure the contract. `has_own_code` comes from the run's process, as unpickled code may hide its author."""
    contract = declared.outline(replica.step)
    contract.own_code |= has_own_code
    baselines, body = Baselines(replica, contract), RememberedBody(replica, is_stock=not contract.own_code)
    with body.remembering():
        if (base := baselines.find(samples)) is None:
            return declared.from_tables(replica.model, contract, first_line(baselines.obstacle, 160))
        body.qualify(base)
        _measure_values(replica, base, contract, baselines.plain_token)
    _measure_sizes(replica, base, contract)
    return contract


def _measure_values(replica: Replica, base: ProbeBatch, contract: Contract, plain_token: int) -> None:
    def rejected(changes: ProbeBatch) -> bool:
        return isinstance(replica.run_hollow(base | changes), Exception)

    labels = base.get("labels", 0)
    if contract.task == "sequence-classification" and is_array(labels, "f") and np.ndim(labels) > 1:
        contract.task = "multi-label-classification"
    contract.measured = True
    contract.depths = {name: value.ndim - 1 for name, value in base.items() if is_array(value, "iufb")}
    contract.ranges = measure_ranges(replica, base, contract)
    contract.ignored_class = measure_ignored_class(replica, base, contract)
    contract.integers = tuple(
        name
        for name in contract.ranges
        if (name == "labels" and not contract.own_code) or rejected({name: base[name].astype(np.float32)})
    )
    contract.end_token = _end_token(base, contract, plain_token, rejected)
    contract.rejects = tuple(quirk for quirk, changes in _quirks(base, contract).items() if rejected(changes))


def _measure_sizes(replica: Replica, base: ProbeBatch, contract: Contract) -> None:
    contract.aligned = measure_aligned(replica, base, contract)
    contract.lengths = measure_lengths(replica, base, contract)
    contract.shapes = features.measure_shapes(replica, base, contract)
    contract.fewest_samples = features.measure_fewest_samples(replica, base)
    contract.tokens_per_image = features.measure_tokens_per_image(replica, base, contract)
    if contract.patches_per_token and is_array(grids := base.get(IMAGE_GRID, 0)):
        placeholders = np.count_nonzero(base.get("input_ids") == contract.image_token)
        if np.prod(grids, -1).sum() != placeholders * contract.patches_per_token:
            contract.patches_per_token = None
    if contract.task in _CLASSIFY_TEXT and _needs_a_pad_token(replica, twice(base)):
        contract.rejects += ("several-rows",)


def _end_token(base: ProbeBatch, contract: Contract, plain: int, rejected: Callable[[ProbeBatch], bool]) -> int | None:
    ids, end = base.get("input_ids", np.zeros(0)), contract.tokens.eos
    if contract.task not in _CLASSIFY_TEXT or end is None or end not in ids:
        return None
    return end if rejected({"input_ids": np.where(ids == end, plain, ids)}) else None


def _quirks(base: ProbeBatch, contract: Contract) -> dict[Quirk, ProbeBatch]:
    """Return, for each quirk, the changed columns of a batch that most models take and a few refuse."""
    quirks: dict[Quirk, ProbeBatch] = {}
    if "bbox" in contract.ranges and base["bbox"].shape[-1] == 4:
        quirks["inverted-box"] = {"bbox": np.zeros_like(base["bbox"]) + np.array([2, 2, 1, 1])}
    if "labels" in contract.ranges:
        quirks["narrow-labels"] = {"labels": base["labels"].astype(np.int32)}
    if "labels" in contract.ranges and contract.task == "seq2seq":
        quirks["unsupervised-row"] = {"labels": np.full_like(base["labels"], IGNORED)}
    if contract.end_token is not None:
        ids = twice(base)["input_ids"]
        ids[0, 1] = contract.end_token
        quirks["uneven-end-tokens"] = twice(base) | {"input_ids": ids}
    return quirks


def _needs_a_pad_token(replica: Replica, pair: ProbeBatch) -> bool:
    """Tell whether the model refuses a batch of two rows, and takes it once its config has a pad token."""
    if not isinstance(replica.run_hollow(pair), Exception):
        return False
    with replica.configs_restored():
        for config in replica.configs:
            config.pad_token_id = 0
        return replica.run_hollow(pair) is None
