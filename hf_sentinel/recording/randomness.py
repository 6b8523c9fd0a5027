"""The random state of Python, numpy and torch as bytes, cheaply enough to take at every step."""

import _random
import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_sentinel.recording.codec import Encoder, decode

_MT19937_BYTES = 625 * 4  # Its key and position.


class RandomState:
    """Python and numpy copy their state word by word when asked, so they are asked only once its memory has changed."""

    def __init__(self, device: Any) -> None:
        self._device = device if getattr(device, "type", None) == "cuda" else None
        self._torch, self._python, self._numpy = sys.modules["torch"], _PythonState(), _NumpyState()

    def take(self) -> list[bytes]:
        """One part each for Python, numpy, torch on the host, and torch on the device."""
        host = self._torch.default_generator.get_state().numpy().tobytes()
        # Reading a CUDA generator does not wait for the device.
        on_device = self._torch.cuda.get_rng_state(self._device).numpy().tobytes() if self._device else b""
        return [self._python.take(), self._numpy.take(), host, on_device]


class _PythonState:
    def __init__(self) -> None:
        self._generator, header = vars(random)["_inst"], object.__basicsize__
        self._memory = _memory(id(self._generator) + header, _random.Random.__basicsize__ - header)
        self._seen: Any = None

    def take(self) -> bytes:
        if (now := (self._memory.raw, self._generator.gauss_next)) != self._seen:
            self._seen, self._encoded = now, Encoder().encode(random.getstate())
        return self._encoded


class _NumpyState:
    def __init__(self) -> None:
        self._global = np.random.mtrand._rand
        self._watched: Any = None
        self._memory: Any = None
        self._seen = self._encoded = b""

    def take(self) -> bytes:
        generator = self._global._bit_generator
        if generator is not self._watched or self._memory.raw != self._seen:
            state = np.random.get_state(legacy=False)
            self._encoded, self._watched = Encoder().encode(state), None
            # A stored Gaussian can be used up without the generator moving.
            if type(generator) is np.random.MT19937 and not state["has_gauss"]:
                self._memory = _memory(generator.ctypes.state_address, _MT19937_BYTES)
                self._watched, self._seen = generator, self._memory.raw
        return self._encoded


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def restore_rng(parts: Sequence[Any], device: Any) -> None:
    torch = sys.modules["torch"]
    python, numpy, host, on_device = parts
    version, words, gauss = decode(python)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(decode(numpy))
    torch.set_rng_state(torch.frombuffer(bytearray(host), dtype=torch.uint8))
    if on_device and getattr(device, "type", None) == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)
