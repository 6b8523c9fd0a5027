"""Padding counts toward the loss: the labels hold the pad id, or are set where `attention_mask` is 0.

The loss falls fast, but the model mostly learns to predict padding.

Fix: write -100 at the padded positions of the labels.
"""

from collections.abc import Iterable, Mapping

from hf_sentinel.data.columns import IGNORED, RowFields
from hf_sentinel.report.fixes import MapColumn, cell
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, rows_where, values_where


class PaddingInLabels(RowRule):
    """In CTC the pad id is the blank, which is no valid target."""

    hinders_learning = True
    explained_by = ("length-mismatch", "mask-all-zero", "mask-has-holes", "token-out-of-vocab", "label-out-of-range")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        known = self._masked(chunk, contract) or (contract.predicts_tokens and contract.tokens.pad is not None)
        return ["labels"] if chunk.has("labels", depth=1) and known else []

    def _masked(self, chunk: Chunk, contract: Contract) -> bool:
        return "labels" in contract.aligned and chunk.has("attention_mask", depth=1)

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        if self._masked(chunk, contract):
            labels, mask = chunk.lined_up(column, "attention_mask")
            return (
                ()
                if not mask.occurrences(0)
                else values_where(labels, mask.equals(0) > labels.equals(IGNORED), variant="masked")
            )
        labels, tokens = chunk[column], contract.tokens
        assert tokens.pad is not None
        if contract.ctc and contract.ctc.blank is not None:
            return values_where(labels, labels.equals(contract.ctc.blank))
        if tokens.pad != tokens.eos:
            return rows_where(labels.holds(-1, tokens.pad))
        return rows_where(labels.holds(-1, tokens.pad) & labels.holds(-2, tokens.pad) & labels.holds(-3, tokens.pad))

    def repaired(self, record: RowFields, roles: Mapping[str, str], contract: Contract) -> RowFields:
        name, pad = roles["labels"], contract.tokens.pad
        labels = record[name]
        if "labels" in contract.aligned and "attention_mask" in roles:
            return {name: [label if seen else IGNORED for label, seen in zip(labels, record[roles["attention_mask"]])]}
        end = max((index + 1 for index, label in enumerate(labels) if label != pad), default=0)
        end += pad == contract.tokens.eos
        return {name: labels[:end] + [IGNORED] * len(labels[end:])}

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        labels, pad = cell(seen.stored), contract.tokens.pad
        if seen.variant == "masked":
            masked = f'[v if m else -100 for v, m in zip({labels}, row["attention_mask"])]'
        elif pad == contract.tokens.eos:  # The first of the run is the real end token.
            masked = f"[-100 if i > 1 and v == {labels}[i - 1] == {pad} else v for i, v in enumerate({labels})]"
        else:
            masked = f"[-100 if v == {pad} else v for v in {labels}]"
        return Advice(
            "padding that counts toward the loss",
            MapColumn(seen.stored, masked, columns=["attention_mask"] * (seen.variant == "masked")),
        )
