"""What a model accepts: the `Contract`, how it is measured, and its cache."""

from hf_sentinel.contract.limits import Contract, Ctc, Length, Range, Tokens

__all__ = ["Contract", "Ctc", "Length", "Range", "Tokens"]
