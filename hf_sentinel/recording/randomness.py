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
_UNWATCHED = ctypes.create_string_buffer(1)


class RandomState:
    """A generator is asked for its state only once its memory has changed, since asking copies it word by word.

    One that holds a spare Gaussian is asked each time: that can be used up while the twister stands still.
    """

    def __init__(self, device: Any) -> None:
        self._device = device if getattr(device, "type", None) == "cuda" else None
        self._torch, self._python, self._numpy = sys.modules["torch"], vars(random)["_inst"], np.random.mtrand._rand
        self._python_memory = _memory(id(self._python) + object.__basicsize__, _WATCHED_BYTES)
        self._numpy_memory, self._numpy_generator = _UNWATCHED, None
        self._host_memory = _torch_memory(self._torch.default_generator) if _shows_draws(self._torch) else _UNWATCHED
        self._python_seen: bytes | None = None
        self._numpy_seen: bytes | None = None
        self._host_seen: bytes | None = None
        self._gaussian_seen: float | None = None
        self._parts = [b""] * 4

    def take(self) -> list[bytes]:
        """One part each for Python, numpy, torch on the host, and torch on the device. The same list until one moves."""
        if self._python_memory.raw != self._python_seen or self._python.gauss_next != self._gaussian_seen:
            self._python_seen, self._gaussian_seen = self._python_memory.raw, self._python.gauss_next
            self._replace(0, Encoder().encode(random.getstate()))
        if self._numpy_memory.raw != self._numpy_seen or self._numpy._bit_generator is not self._numpy_generator:
            self._take_numpy()
        if self._host_memory.raw != self._host_seen:
            self._take_host()
        if self._device:  # Reading a CUDA generator does not wait for the device.
            self._replace(3, self._torch.cuda.get_rng_state(self._device).numpy().tobytes())
        return self._parts

    def _take_numpy(self) -> None:
        generator, state = self._numpy._bit_generator, np.random.get_state(legacy=False)
        self._numpy_memory, self._numpy_generator, self._numpy_seen = _UNWATCHED, generator, None
        if type(generator) is np.random.MT19937 and not state["has_gauss"]:
            end = generator.ctypes.state_address + _TWISTER_BYTES
            self._numpy_memory = _memory(end - _WATCHED_BYTES, _WATCHED_BYTES)
            self._numpy_seen = self._numpy_memory.raw
        self._replace(1, Encoder().encode(state))

    def _take_host(self) -> None:
        seen, state = self._host_memory.raw, self._torch.default_generator.get_state().numpy().tobytes()
        watched = self._host_memory is not _UNWATCHED and state.endswith(_NO_TORCH_GAUSSIAN)
        self._host_seen = seen if watched else None
        self._replace(2, state)

    def _replace(self, index: int, part: bytes) -> None:
        self._parts = [*self._parts[:index], part, *self._parts[index + 1 :]]


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _torch_memory(generator: Any) -> Any:
    return _memory(generator._cdata, _TORCH_HEADER_BYTES + _WATCHED_BYTES)


def _shows_draws(torch: Any) -> bool:
    """Tried on a generator of our own, since torch does not promise its layout."""
    generator = torch.Generator()
    if not hasattr(generator, "_cdata"):
        return False
    before = _torch_memory(generator).raw
    torch.empty(1, device="cpu").random_(generator=generator)
    return _torch_memory(generator).raw != before


def restore_rng(parts: Sequence[Any], device: Any) -> None:
    torch = sys.modules["torch"]
    python, numpy, host, on_device = parts
    version, words, gauss = decode(python)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(decode(numpy))
    torch.set_rng_state(torch.frombuffer(bytearray(host), dtype=torch.uint8))
    if on_device and getattr(device, "type", None) == "cuda":
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)
