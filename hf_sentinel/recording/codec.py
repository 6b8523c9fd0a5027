"""Encodes rows and batches as MessagePack, so that reading a record never runs code."""

import math
import operator
import sys
from collections import UserDict
from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from hf_sentinel.data.ragged import as_numpy, entries_of

ColumnKey = str | int
"""A column is known by its name or, where rows are tuples, by its place."""

_ARRAY, _IMAGE, _OPAQUE = 1, 2, 3
_MARK = b"\xc1"
"""No MessagePack begins with this byte."""
_encode = msgspec.msgpack.Encoder().encode
_HEAVY_VALUES = 4096
_MOST_ZEROS = 1 << 30
_WORTH_NARROWING = 512
_INT64 = np.dtype(np.int64)
_NARROWER = [(np.iinfo(name).min, np.iinfo(name).max, np.dtype(name)) for name in ("i1", "i2", "u2", "i4")]


class Opaque:
    """Stands in for an object that has no stored form."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _ShapeOnly:
    """Stands for a large float array that is stored as its shape alone, and is read back as zeros."""

    def __init__(self, origin: str, shape: tuple[int, ...]) -> None:
        self.origin, self.shape = origin, shape


class BatchEncoder:
    def __init__(self) -> None:
        self.exact = True
        """This turns False when something is encoded that cannot be read back as it was."""
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._encode_other)
        self.encode = self._encoder.encode

    def batch(self, batch: Any, budget: int) -> tuple[bytes | None, bool]:
        """Encode a collated batch, or give None if it exceeds the budget, and tell whether the encoding is exact."""
        self.exact, size = True, 0
        try:
            if (entries := entries_of(batch)) is not None:
                batch = entries
                for value in entries.values():
                    size += getattr(value, "nbytes", 0)
            if size > budget and least_bytes(batch := lightened(batch)) > budget:
                return None, False
            content = self.encode(batch)
        except Exception:
            return None, False
        return (content, self.exact) if batch is not None and len(content) <= budget else (None, False)

    def _encode_other(self, value: Any) -> Any:
        if getattr(value, "is_cpu", False) or isinstance(value, np.ndarray):
            array = as_numpy(value)
            if array.dtype.kind not in "biuf":
                return array.tolist()
            if array.size >= _WORTH_NARROWING and array.dtype is _INT64 and hasattr(value, "is_cpu"):
                array = _narrowed(array)
            raw = array.data if array.size > _HEAVY_VALUES and array.flags.c_contiguous else array.tobytes()
            return Ext(_ARRAY, _encode((*_type_names(value.dtype, array.dtype), array.shape, raw)))
        if isinstance(value, UserDict):  # Any other mapping makes its values by calling the user's code.
            return value.data
        if isinstance(value, np.generic):
            return value.item()
        if _is_image(value):
            value = value.convert("RGBA") if value.mode == "P" else value
            return Ext(_IMAGE, msgspec.msgpack.encode((value.mode, value.size, value.tobytes())))
        self.exact = False
        if isinstance(value, _ShapeOnly):
            return Ext(_ARRAY, _encode((value.origin, "<f4", value.shape, None)))
        return Ext(_OPAQUE, type(value).__name__.encode())


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Convert int64 ids or masks to the smallest type that holds them, which costs less to write and to keep."""
    least, most = array.item(array.argmin()), array.item(array.argmax())
    for low, high, dtype in _NARROWER:
        if low <= least and most <= high:
            return array.astype(dtype)
    return array


def _origin(dtype: Any) -> str:
    return "numpy" if isinstance(dtype, np.dtype) else str(dtype)


@cache
def _type_names(given: Any, stored: np.dtype) -> tuple[str, str]:
    return _origin(given), stored.str


def _list_shape(value: Any) -> tuple[int, ...]:
    return (len(value), *(_list_shape(value[0]) if value else ())) if isinstance(value, list) else ()


def lightened(value: Any) -> Any:
    """Return a row or batch in which each large float array is replaced by its shape."""
    if isinstance(value, dict | UserDict):
        return {name: lightened(item) for name, item in dict.items(value if isinstance(value, dict) else value.data)}
    if isinstance(value, list) and value:
        leaf = value
        while isinstance(leaf, list) and leaf:
            leaf = leaf[0]
        if isinstance(leaf, float):
            return _ShapeOnly("list", shape) if np.prod(shape := _list_shape(value)) > _HEAVY_VALUES else value
        return value if isinstance(leaf, int | str) else [lightened(item) for item in value]
    heavy = "float" in str(getattr(value, "dtype", "")) and math.prod(value.shape) > _HEAVY_VALUES
    return _ShapeOnly(_origin(value.dtype), tuple(value.shape)) if heavy else value


def least_bytes(value: object) -> int:
    """Return a size that the arrays and images in a value take at least when they are encoded, without copying them."""
    sizes = []

    def count(one: Any) -> object:
        if _is_image(one):
            sizes.append(one.width * one.height * len(one.getbands()) // (8 if one.mode == "1" else 1))
        elif getattr(one, "is_cpu", False) or isinstance(one, np.ndarray):
            sizes.append(math.prod(one.shape))
        return one.data if isinstance(one, UserDict) else None

    msgspec.msgpack.encode(value, enc_hook=count)
    return sum(sizes)


def _is_image(value: object) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(value, "tobytes")


class Marked(msgspec.Struct, array_like=True):
    """Holds encoded rows that may have a column which nothing reads. They have this form only in memory."""

    names: list[Any]
    """These are the names of the rows' columns, or none if those are not known."""
    rows: bytes
    apart: bytes | None = None
    """The columns that are known to be unread are encoded here, and not in `rows`."""

    def packed(self) -> bytes:
        return _MARK + _encode(self)

    @staticmethod
    def of(content: bytes) -> "Marked | None":
        return _decode_marked(memoryview(content)[len(_MARK) :]) if content.startswith(_MARK) else None


_decode_marked = msgspec.msgpack.Decoder(Marked).decode


def decode(content: bytes, *, tensors: bool = False) -> Any:
    """Decode rows or a batch. Tensors become numpy arrays unless `tensors` is set, which spares importing torch."""

    def decode_other(code: int, data: memoryview) -> Any:
        if code == _ARRAY:
            origin, dtype, shape, raw = msgspec.msgpack.decode(data)
            if raw is None and np.prod(shape, dtype=float) > _MOST_ZEROS:
                raise ValueError("an outline is too large")
            array = np.zeros(shape, dtype) if raw is None else np.frombuffer(bytearray(raw), dtype).reshape(shape)
            if origin == "torch.int64":
                array = array.astype(_INT64, copy=False)
            if tensors and origin.startswith("torch."):
                torch = sys.modules["torch"]
                return torch.from_numpy(array).to(getattr(torch, origin.removeprefix("torch.")))
            return array.tolist() if tensors and origin == "list" else array
        if code == _IMAGE and tensors:
            from PIL import Image

            mode, size, raw = msgspec.msgpack.decode(data)
            return Image.frombytes(mode, tuple(size), raw)
        return Opaque("image" if code == _IMAGE else bytes(data).decode(errors="replace"))

    marked = Marked.of(content)
    value = msgspec.msgpack.decode(marked.rows if marked else content, ext_hook=decode_other)
    if not (marked and marked.apart):
        return value
    rows = map(operator.or_, value, decode(marked.apart, tensors=tensors))
    return [{name: row[name] for name in marked.names if name in row} for row in rows]
