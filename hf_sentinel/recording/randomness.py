"""The random state of Python, numpy and torch as bytes, cheaply enough to take at every step."""

import ctypes
import random
import sys
from typing import Any

import msgspec
import numpy as np

from hf_sentinel.recording.codec import Encoder, decode

_MT19937_BYTES = 625 * 4  # Its key and position.


class RandomState:
    """Most runs draw from torch alone, so the other two are encoded again only when they have moved."""

    def __init__(self, device: Any) -> None:
        self._device = device if getattr(device, "type", None) == "cuda" else None
        self._encoder = Encoder()
        self._python: tuple[Any, bytes] = (None, b"")
        self._numpy: tuple[Any, bytes] = (None, b"")

    def take(self) -> bytes:
        torch, python, raw = sys.modules["torch"], random.getstate(), _numpy_raw()
        if python != self._python[0]:
            self._python = python, self._encoder.encode(python)
        if raw is None or raw != self._numpy[0]:
            state = np.random.get_state(legacy=False)
            # A stored Gaussian can be used up without the generator moving.
            self._numpy = None if state["has_gauss"] else raw, self._encoder.encode(state)
        # Reading a CUDA generator does not wait for the device.
        on_device = torch.cuda.get_rng_state(self._device).numpy().data if self._device else None
        return self._encoder.encode((self._python[1], self._numpy[1], torch.get_rng_state().numpy().data, on_device))


def _numpy_raw() -> bytes | None:
    """`get_state` copies word by word, and takes longer than the rest of a step's record together."""
    generator = np.random.mtrand._rand._bit_generator
    is_default = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES) if is_default else None


def restore_rng(stored: bytes, device: Any) -> None:
    torch = sys.modules["torch"]
    python, numpy, host, on_device = msgspec.msgpack.decode(stored)
    version, words, gauss = decode(python)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(decode(numpy))
    torch.set_rng_state(torch.frombuffer(bytearray(host), dtype=torch.uint8))
    if on_device is not None and getattr(device, "type", None) == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)
