"""The labels do not line up with the input, so the model learns the wrong target at each position.

A causal model shifts its labels itself, so they must not be shifted already, and must be the same text as the input.
With label smoothing, Trainer fails to shift them for some models. An encoder-decoder learns to copy if
`decoder_input_ids` equal the labels. A tagger needs a tag for each token, not for each word.

Fix: make a causal model's labels a copy of its `input_ids`, leave `decoder_input_ids` to the model, and spread tags
over the tokens with `word_ids()`.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.contract import Contract
from hf_sentinel.data.columns import IGNORED
from hf_sentinel.report.fixes import Setting, Words
from hf_sentinel.rules.kit import Advice, Chunk, Hit, Ragged, RowRule, Seen, Setup, SetupRule, rows_where, values_where
from hf_sentinel.rules.tokens.length_mismatch import ALIGN, JOIN

_COPY = Words("do not shift the labels: input_ids = ids; labels = ids, with -100 where no loss is wanted")
_ADVICE = {
    "ahead": Advice(
        "labels that are already shifted: the model shifts them again, and learns the token after the next", _COPY
    ),
    "behind": Advice("labels that are shifted one token behind the input, so the model learns to copy it", _COPY),
    "other": Advice("labels that are not the input's own tokens: this model learns from one sequence", JOIN),
    "decoder": Advice(
        "decoder_input_ids that equal the labels, so the model learns to copy them",
        Words("leave decoder_input_ids out; the model makes them from the labels"),
    ),
    "words": Advice("tags that begin on the start token and stop before the end, so they look given per word", ALIGN),
}


class LabelsMisaligned(RowRule, SetupRule):
    """Whether the loss shifts is measured, so a loss of the user's own may take shifted labels.

    Label smoothing shifts only for the causal models that Trainer knows by name, and teaches any other to copy.
    """

    hinders_learning = True
    explained_by = ("length-mismatch", "label-out-of-range", "token-out-of-vocab")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        ids = _partner(contract)
        return ["labels"] if ids and chunk.has("labels", ids, depth=1) and not chunk.has("shift_labels") else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        partner = _partner(contract)
        assert partner
        labels, ids = chunk.lined_up(column, partner)
        if contract.task == "token-classification":
            return _per_word(labels, ids, contract)
        if partner == "decoder_input_ids":
            copied = (_differing(labels, ids, 0, contract)[1] == 0) & (_differing(labels, ids, 1, contract)[1] > 1)
            return rows_where(copied, variant="decoder")
        if np.count_nonzero(labels.narrow == ids.narrow) + labels.occurrences(IGNORED) >= labels.values.size:
            return ()
        flags, wrong = _differing(labels, ids, 0, contract)
        suspects, hits = wrong > 1, []
        for variant, shift in (("ahead", 1), ("behind", -1)):
            # A few may differ even then, where documents were shifted one by one and then joined.
            shifted = suspects & (4 * _differing(labels, ids, shift, contract)[1] < wrong)
            hits += values_where(labels, flags & np.repeat(shifted, labels.sizes), variant=variant)
            suspects &= ~shifted
        if contract.model and not contract.own_code:  # Without a model they may be an encoder-decoder's.
            suspects &= 2 * wrong > labels.count(_targets(labels, contract))
            hits += values_where(labels, flags & np.repeat(suspects, labels.sizes), variant="other")
        return hits

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        """Leave out "words" for a minority of rows, and "other" if those may be too short to show their shift."""
        least = {"words": rows / 2, "other": counts.get("ahead", 0) + counts.get("behind", 0)}
        return [variant for variant, count in counts.items() if count > least.get(variant, 0)]

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        if position is None:
            return ""
        labels, ids = (chunk[name].row(row)[position : position + 4].tolist() for name in (column, "input_ids"))
        return f"from position {position} the labels are {labels} and the ids are {ids}"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        return _ADVICE[seen.variant]

    def inspect(self, setup: Setup, contract: Contract) -> Advice | None:
        valid, batches = contract.ranges.get("labels"), [batch for _, batch in setup.samples]
        unshifted = contract.task == "causal-lm" and contract.measured and valid and not valid.skips_first
        if not (contract.smooths_labels and unshifted and batches and batches[0].has("labels", "input_ids", depth=1)):
            return None
        if _differing(*batches[0].lined_up("labels", "input_ids"), 0, contract)[1].any():
            return None
        problem = "with label smoothing Trainer does not shift this model's labels, so it learns to copy its input"
        return Advice(problem, Setting("label_smoothing_factor", 0.0))


def _partner(contract: Contract) -> str | None:
    """Return the column that the labels must be in line with, or None if too little is known of the loss."""
    valid = contract.ranges.get("labels")
    if contract.task in ("causal-lm", "image-text-to-text"):
        shifts = valid and valid.skips_first and (contract.measured or not contract.own_code)
        return "input_ids" if shifts or not contract.model else None
    if contract.own_code or (valid and valid.skips_first):
        return None
    if contract.task == "token-classification":
        return None if None in (contract.tokens.bos, contract.tokens.eos) else "input_ids"
    return "decoder_input_ids" if contract.task in ("seq2seq", "speech-seq2seq") else None


def _targets(labels: Ragged, contract: Contract) -> np.ndarray:
    pad = contract.tokens.pad
    return ~(labels.equals(IGNORED) | (pad is not None and labels.equals(pad)))


def _differing(labels: Ragged, ids: Ragged, shift: int, contract: Contract) -> tuple[np.ndarray, np.ndarray]:
    """Flag each target that differs from the id `shift` places further on, and count those in each row."""
    flags = _targets(labels, contract) & (labels.values != np.roll(ids.values, -shift))
    if shift:
        flags[labels.starts if shift < 0 else labels.offsets[1:][labels.sizes > 0] - 1] = False
    return flags, labels.count(flags)


def _per_word(labels: Ragged, ids: Ragged, contract: Contract) -> list[Hit]:
    """Find tags that were given per word. They run without a gap from the start token, and stop before the end."""
    start, end = contract.tokens.bos, contract.tokens.eos
    assert start is not None and end is not None
    tagged = ids.holds(0, start) & ~labels.holds(0, IGNORED)
    if not tagged.any():
        return []
    ignored = labels.equals(IGNORED)
    after_ignored = np.roll(ignored, 1)
    after_ignored[labels.starts] = False
    unbroken, short = labels.count(after_ignored & ~ignored) == 0, labels.count(after_ignored & ids.equals(end)) > 0
    return rows_where(tagged & unbroken & short, variant="words")
