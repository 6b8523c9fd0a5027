"""A transcript needs more frames than its audio has.

The CTC loss is then infinite, which ruins the weights. With `ctc_zero_infinity=True` the row is silently ignored
instead.

Fix: drop the row. Its transcript seldom belongs to its audio.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, KeepRows, RowRule, Seen, cell, rows_where


class CtcTargetTooLong(RowRule):
    """CTC needs a frame for each label, and one more between equal neighbours."""

    severity = "error"
    explained_by = ("label-out-of-range",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["labels"] if contract.ctc and chunk.has("labels", "input_values", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        assert contract.ctc
        return rows_where(_needed(chunk, contract) > _frames(chunk, contract), certain=not contract.ctc.zero_infinity)

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return f"needs {_needed(chunk, contract)[row]:,} frames, has {_frames(chunk, contract)[row]:,}"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        assert contract.ctc
        window, stride, labels = 1, 1, cell(seen.stored)
        for kernel, step in zip(contract.ctc.kernels, contract.ctc.strides):
            window, stride = window + (kernel - 1) * stride, stride * step
        needed = f"sum(1 + (a == b) for a, b in zip([-1, *{labels}], {labels}) if 0 <= b != {contract.ctc.blank})"
        samples = 'sum(row.get("attention_mask", [len(row["input_values"])]))'
        fix = KeepRows(f"{needed} <= ({samples} - {window}) // {stride} + 1", columns=[seen.stored, "input_values"])
        return Advice("a transcript too long for its audio", fix)


def _frames(chunk: Chunk, contract: Contract) -> np.ndarray:
    assert contract.ctc
    mask = chunk["attention_mask"] if chunk.has("attention_mask", depth=1) else None
    frames = chunk["input_values"].lengths if mask is None else mask.sizes - mask.count(mask.equals(0))
    for kernel, stride in zip(contract.ctc.kernels, contract.ctc.strides):
        frames = (frames - kernel) // stride + 1
    return np.maximum(frames, 0)


def _needed(chunk: Chunk, contract: Contract) -> np.ndarray:
    assert contract.ctc
    labels = chunk["labels"]
    real = (labels.values >= 0) & (labels.values != contract.ctc.blank)
    repeats = np.zeros_like(real)
    repeats[1:] = real[1:] & (labels.values[1:] == labels.values[:-1])
    repeats[labels.starts] = False
    return labels.count(real) + labels.count(repeats)
