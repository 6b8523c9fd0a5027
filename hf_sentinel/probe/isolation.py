"""Using the user's dataset and collator in process without changing what the run later draws from them."""

import gc
import io
import logging
import pickle
import random
import sys
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_SMALL = 256
_LIBRARIES = ("torch", "transformers", "datasets", "numpy", "pyarrow", "pandas", "tokenizers", "builtins", "logging")


def copy_of(value: T) -> T:
    """A copy of counters, generators and closures that shares bulk data, models and tokenizers with the original."""
    import cloudpickle

    shared: list[Any] = []

    class Copier(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if (obj is value and not isinstance(obj, list | tuple)) or not _is_shared(obj):
                return None
            shared.append(obj)
            return len(shared) - 1

    class Restorer(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    buffer = io.BytesIO()
    try:
        Copier(buffer).dump(value)
        buffer.seek(0)
        return Restorer(buffer).load()
    except Exception:
        return value  # `undisturbed` still protects its random state.


def _is_shared(obj: Any) -> bool:
    if isinstance(obj, list | tuple | dict | set | str | bytes):
        return len(obj) > 1024
    if isinstance(obj, np.ndarray):
        return obj.size > 1024
    # Unpickling a class from __main__ would rebind the methods of the live class.
    if isinstance(obj, type | io.IOBase | types.ModuleType):
        return True
    origins = {f"{base.__module__.split('.')[0]}.{base.__name__}" for base in type(obj).__mro__}
    return bool(origins & _SHARED_TYPES) or type(obj).__module__.startswith(("pyarrow", "_thread", "sqlite3", "h5py"))


_SHARED_TYPES = {
    "torch.Module", "torch.Tensor", "datasets.Table", "pandas.NDFrame", "transformers.Trainer",
    "transformers.PreTrainedTokenizerBase", "transformers.ProcessorMixin", "accelerate.Accelerator",
}  # fmt: skip


@contextmanager
def undisturbed(*roots: Any) -> Iterator[None]:
    """Restore the global random state, and that of any generator reachable from `roots`, and keep quiet."""
    generators = [random, np.random, *_generators(roots)]
    if torch := sys.modules.get("torch"):
        generators.append(torch.default_generator)
    saved = [(generator, _get_state(generator)) for generator in generators]
    library_log = logging.getLogger("transformers")
    level = library_log.level
    library_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        library_log.setLevel(level)
        for generator, state in saved:
            _set_state(generator, state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _generators(roots: tuple[Any, ...]) -> Iterator[Any]:
    """A copy cannot protect a generator that a method reads from its module's globals, so look for those too."""
    kinds: tuple[type, ...] = (random.Random, np.random.Generator, np.random.RandomState)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(8):
        fresh = {id(obj): obj for obj in level if id(obj) not in seen}
        seen |= fresh
        yield from (
            obj for obj in fresh.values() if isinstance(obj, kinds) and not isinstance(obj, random.SystemRandom)
        )
        level = list(islice((inner for obj in fresh.values() for inner in _references(obj)), 20_000))


def _references(obj: Any) -> list[Any]:
    if isinstance(obj, list | tuple | dict):
        return list(obj.values() if isinstance(obj, dict) else obj) if len(obj) <= _SMALL else []
    if isinstance(obj, types.MethodType):
        return [obj.__self__, obj.__func__]
    if isinstance(obj, types.FunctionType):
        if (obj.__module__ or "").startswith(_LIBRARIES):
            return []
        codes = [obj.__code__, *(c for c in obj.__code__.co_consts if isinstance(c, types.CodeType))]
        named = [obj.__globals__.get(name) for code in codes for name in code.co_names]
        cells = [value for cell in obj.__closure__ or () for value in gc.get_referents(cell)]
        return [*named, *cells, *(obj.__defaults__ or ())]
    if isinstance(obj, type):
        return [] if obj.__module__.startswith(_LIBRARIES) else [*vars(obj).values(), *obj.__bases__]
    if isinstance(obj, int | float | str) or _is_shared(obj):
        return []
    return [type(obj), *getattr(obj, "__dict__", {}).values()]
