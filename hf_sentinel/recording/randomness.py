"""The random state of Python, numpy and torch as bytes, cheaply enough to take at every step."""

import ctypes
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_sentinel.recording.codec import Encoder, decode

_TWISTER_BYTES = 625 * 4
_WATCHED_BYTES = 32
"""A Mersenne Twister's position and the seven words beside it. No draw or seed leaves them all as they were."""
_TORCH_HEADER_BYTES = 160
"""More than comes before the twister in torch's generator, and far less than the twister's own size."""
_NO_TORCH_GAUSSIAN = bytes(40)
_UNWATCHED = memoryview(b"")
_NUMPY, _DEVICE = 1, 3


class RandomState:
    """A generator is asked for its state only once its memory has changed, since asking copies it word by word.

    One that holds a spare Gaussian is asked each time: that can be used up while the twister stands still.
    """

    def __init__(self, device: Any) -> None:
        self._device = device if getattr(device, "type", None) == "cuda" else None
        self._torch, self._python, self._numpy = sys.modules["torch"], vars(random)["_inst"], np.random.mtrand._rand
        self._numpy_generator: Any = None
        self._memory = [
            _memory(id(self._python) + object.__basicsize__, _WATCHED_BYTES),
            _UNWATCHED,
            _torch_memory(self._torch.default_generator) if _shows_draws(self._torch) else _UNWATCHED,
        ]
        self._seen: list[bytearray | None] = [None] * 3
        self._parts = [b""] * 4

    def take(self) -> list[bytes]:
        """A part each for Python, numpy, torch on the host and torch on the device. The same list until one moves."""
        if self._numpy._bit_generator is not self._numpy_generator:
            self._watch_numpy()
        if self._seen != self._memory:
            for index, ask in enumerate((self._ask_python, self._ask_numpy, self._ask_host)):
                if self._seen[index] != self._memory[index]:
                    seen = bytearray(self._memory[index])
                    state, spare_gaussian = ask()
                    self._seen[index] = None if spare_gaussian or not seen else seen
                    self._replace(index, state)
        if self._device:  # Reading a CUDA generator does not wait for the device.
            self._replace(_DEVICE, self._torch.cuda.get_rng_state(self._device).numpy().tobytes())
        return self._parts

    def _watch_numpy(self) -> None:
        generator = self._numpy._bit_generator
        self._seen[_NUMPY], self._memory[_NUMPY], self._numpy_generator = None, _UNWATCHED, generator
        if type(generator) is np.random.MT19937:
            end = generator.ctypes.state_address + _TWISTER_BYTES
            self._memory[_NUMPY] = _memory(end - _WATCHED_BYTES, _WATCHED_BYTES)

    def _ask_python(self) -> tuple[bytes, bool]:
        return Encoder().encode(random.getstate()), self._python.gauss_next is not None

    def _ask_numpy(self) -> tuple[bytes, bool]:
        state = np.random.get_state(legacy=False)
        return Encoder().encode(state), bool(state["has_gauss"])

    def _ask_host(self) -> tuple[bytes, bool]:
        state = self._torch.default_generator.get_state().numpy().tobytes()
        return state, not state.endswith(_NO_TORCH_GAUSSIAN)

    def _replace(self, index: int, part: bytes) -> None:
        self._parts = [*self._parts[:index], part, *self._parts[index + 1 :]]


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _torch_memory(generator: Any) -> memoryview:
    return _memory(generator._cdata, _TORCH_HEADER_BYTES + _WATCHED_BYTES)


def _shows_draws(torch: Any) -> bool:
    """Tried on a generator of our own, since torch does not promise its layout."""
    generator = torch.Generator()
    if not hasattr(generator, "_cdata"):
        return False
    before = bytes(_torch_memory(generator))
    torch.empty(1, device="cpu").random_(generator=generator)
    return _torch_memory(generator) != before


def restore_rng(parts: Sequence[Any], device: Any) -> None:
    torch = sys.modules["torch"]
    python, numpy, host, on_device = parts
    version, words, gauss = decode(python)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(decode(numpy))
    torch.set_rng_state(torch.frombuffer(bytearray(host), dtype=torch.uint8))
    if on_device and getattr(device, "type", None) == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)
