"""Copies a function, with all that it can reach, into a file from which a spawned process runs it.

None of the user's code runs while the copy is made, and none of the user's files is imported to load it. Whatever
cannot be copied is replaced by a `Missing`, so it matters only if the function comes to use it.
"""

import functools
import inspect
import io
import mmap
import os
import pickle
import sys
import threading
import time
import types
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from hf_sentinel import process
from hf_sentinel.hosts import inside
from hf_sentinel.hosts.libraries import is_users, users_modules
from hf_sentinel.patches import own_attributes

_MOST_BYTES, _SHARE_OF_MEMORY, _MOST_SECONDS = 2 << 30, 0.25, 15
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_LEFT_BEHIND = ("torch.nn.Parameter", "torch.optim.Optimizer", "transformers.trainer_callback.CallbackHandler")
_SHARED_BETWEEN_PROCESSES = ("multiprocessing", "multiprocess")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO)
_CACHED_FUNCTION = type(functools.cache(len))
_USES = """setattr get call len iter next getitem setitem contains bool str repr format int float index
enter eq lt le gt ge neg add radd sub rsub mul rmul truediv rtruediv matmul rmatmul instancecheck subclasscheck"""


class Missing:
    """Stands for something that the process lacks. Any use of it ends the process, and its work is unchecked."""

    __hash__ = object.__hash__

    def __init__(self, reason: str, kind: type = object) -> None:
        """`isinstance` takes it for a `kind`."""
        object.__getattribute__(self, "__dict__").update(reason=reason, kind=kind)

    def __getattribute__(self, name: str) -> type:
        return object.__getattribute__(self, "kind") if name == "__class__" else Missing._give_up(self)

    def _give_up(self, *_: object, **__: object) -> NoReturn:
        inside.give_up(object.__getattribute__(self, "reason"))


for _use in _USES.split():
    setattr(Missing, f"__{_use}__", Missing._give_up)


class Namespace(NamedTuple):
    """Arrives as a module in which each of the user's names is `Missing`, until the copy brings its value."""

    name: str
    names: list[str]
    dunders: dict[str, object]

    @classmethod
    def of(cls, module: types.ModuleType) -> "Namespace":
        held = vars(module).copy()
        dunders: dict[str, object] = {name: held[name] for name in ("__package__", "__file__") if name in held}
        return cls(module.__name__, [name for name in held if not name.startswith("__")], dunders)

    def __reduce__(self) -> Any:
        return _hollow_module, tuple(self)


def pack(value: object, path: str) -> None:
    """Write the copy, and beside it the script's namespace. Raise `Unchecked` if that takes too much memory or time."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = users_modules()
    with open(path, "wb") as file, ExitStack() as cleanup:
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        copier = _Copier(_CappedFile(file), modules)
        copier.dump((value, copier.namespace_of(sys.modules["__main__"])))


class _Globals(NamedTuple):
    namespace: Namespace

    def __reduce__(self) -> Any:
        return vars, (self.namespace,)


class _CappedFile:
    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self._deadline = file, time.monotonic() + _MOST_SECONDS
        self.room = min(_MOST_BYTES, int(_SHARE_OF_MEMORY * process.available_memory()))

    def write(self, data: Any) -> int:
        self.room -= memoryview(data).nbytes
        if self.room < 0 or time.monotonic() > self._deadline:
            raise inside.Unchecked("it is too large to copy into another process")
        return self._file.write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Copier(cloudpickle.Pickler):
    def __init__(self, file: _CappedFile, modules: list[types.ModuleType]) -> None:
        super().__init__(file, protocol=5)
        self._namespaces: dict[int, Namespace] = {}
        for module in modules:  # A module and its functions go on sharing their globals.
            self.globals_ref[id(vars(module))] = _Globals(self.namespace_of(module))
        self._file = file
        self._memory: dict[object, object] = {}
        """The first buffer or storage at each place in memory. Views that share one go on sharing it."""
        self._ways: dict[type, Callable[[Any], Any]] = {}

    def namespace_of(self, module: types.ModuleType) -> Namespace:
        return self._namespaces.setdefault(id(module), Namespace.of(module))

    def reducer_override(self, obj: object) -> Any:
        if (kind := type(obj)) not in self._ways:
            self._ways[kind] = self._way_for(kind)
        try:
            return self._ways[kind](obj)
        except Exception:
            return _missing(obj)

    def _way_for(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, type | types.FunctionType):
            return super().reducer_override
        if issubclass(kind, types.ModuleType):
            return self._module
        if _is(kind, *_LEFT_BEHIND) or kind.__module__.partition(".")[0] in _SHARED_BETWEEN_PROCESSES:
            return _missing
        if kind in _LOCKS:
            return lambda _: (_new_lock, (kind is type(threading.RLock()),))
        if kind is types.BuiltinMethodType:
            return _native_method
        if kind in _FILES:
            return _file
        if _is(kind, "torch.nn.Module") or _pickles_by_users_code(kind):
            return _as_it_is
        if _is(kind, "torch.Tensor", "numpy.ndarray", "pyarrow.Table"):
            return self._array
        if _is(kind, "pyarrow.Buffer"):
            return lambda one: self._shared(one, (one.address, one.size))
        if _is(kind, "torch.storage.TypedStorage"):
            return lambda one: self._shared(one, (one._untyped_storage._cdata, one.dtype))
        return (lambda _: NotImplemented) if kind in self.dispatch_table else _by_its_library

    def _module(self, module: types.ModuleType) -> Any:
        if not is_users(module):
            return _imported, (module.__name__,)
        namespace = self.namespace_of(module)
        names = {name: vars(module)[name] for name in namespace.names}
        return _same, (namespace,), (names, {}, None), None, None, _fill

    def _shared(self, obj: object, place: object) -> Any:
        first = self._memory.setdefault(place, obj)
        return obj.__reduce_ex__(5) if first is obj else (_same, (first,))

    def _array(self, array: Any) -> Any:
        if _is(type(array), "numpy.memmap") and isinstance(array.base, mmap.mmap) and array.mode != "c":
            order = "C" if array.flags.c_contiguous else "F"
            return type(array), (array.filename, array.dtype, "c", array.offset, array.shape, order)
        if not _is(type(array), "torch.Tensor"):
            size = array.get_total_buffer_size() if _is(type(array), "pyarrow.Table") else array.nbytes
        elif array.device.type == "cpu":
            size = array.untyped_storage().nbytes()
        else:
            return _missing(array)
        return _missing(array, "is too large to copy") if size > self._file.room else array.__reduce_ex__(5)


def _is(kind: type, *names: str) -> bool:
    """Tell whether a class is one of these, without importing their libraries."""
    places = (name.rpartition(".") for name in names)
    return any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for module, _, name in places)


def _pickles_by_users_code(kind: type) -> bool:
    """Such code may change the object, as by closing its file, and so must not run in the user's process."""
    names = [*_PICKLING_HOOKS, "__getattr__", "__getattribute__"]
    names += ["__iter__", "items"] if issubclass(kind, list | dict | set) else []
    hooks = (inspect.unwrap(vars(base)[name]) for base in kind.__mro__ for name in names if name in vars(base))
    return any(is_users(sys.modules.get(getattr(hook, "__globals__", {}).get("__name__", ""))) for hook in hooks)


def _missing(obj: object, why: str = "cannot be copied") -> Any:
    kind = next(base for base in type(obj).__mro__ if _is_named(base, base.__module__, base.__qualname__))
    return Missing, (f"its code uses a {type(obj).__name__} object, which {why} into another process", kind)


def _is_named(obj: object, module: str, name: str) -> bool:
    """Tell whether a library has the object under this name."""
    home = sys.modules.get(module)
    return (
        not is_users(home) and functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home) is obj
    )


def _by_its_library(obj: Any) -> Any:
    reduced = obj.__reduce_ex__(5)
    if not isinstance(reduced, str):
        return reduced
    if _is_named(obj, vars(pickle)["whichmodule"](obj, reduced), reduced):
        return reduced
    return (_cached, (obj.__wrapped__, obj.cache_parameters())) if type(obj) is _CACHED_FUNCTION else _missing(obj)


def _as_it_is(obj: Any) -> Any:
    """Copy the object's attributes, as a fork would, whatever its class says about pickling."""
    native: Any = next(base for base in type(obj).__mro__ if base.__module__ == "builtins" or base is OrderedDict)
    if native not in (object, list, dict):
        return _missing(obj)
    members = (member for base in type(obj).__mro__ for member in vars(base).values())
    slots = {one.__name__: one.__get__(obj) for one in members if type(one) is types.MemberDescriptorType}
    attributes = object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}
    content = None if native is object else list(native.items(obj) if native is dict else native.__iter__(obj))
    state = own_attributes(types.SimpleNamespace(**attributes)), slots, content
    return _blank, (native, type(obj)), state, None, None, _fill


def _hollow_module(home: str, names: list[str], dunders: dict[str, object]) -> types.ModuleType:
    module = types.ModuleType(home)
    reason = "its code looks up {}.{} by name, which another process lacks"
    unlike = "its code calls {}(), which gives other numbers in another process"
    vars(module).update({name: Missing(unlike.format(name)) for name in ("hash", "id")})
    vars(module).update({name: Missing(reason.format(home, name)) for name in names} | dunders)
    return module


def _native_method(method: Any) -> Any:
    reduced = _by_its_library(method)
    return (_member, reduced[1]) if reduced[0] is getattr else reduced


def _member(owner: object, name: str) -> object:
    return owner if type(owner) is Missing else getattr(owner, name)


def _file(file: Any) -> Any:
    """Open a file again at its position. What is written to one is discarded."""
    text = {"encoding": file.encoding, "errors": file.errors} if type(file) is io.TextIOWrapper else {}
    if not file.readable():
        return _opened, (os.devnull, "w" if text else "wb", text, 0)
    if file.writable() or not os.path.samestat(os.fstat(file.fileno()), os.stat(path := os.fspath(file.name))):
        return _missing(file)
    return _opened, (path, "r" if text else "rb", text, file.tell())


def _opened(path: str, mode: str, options: dict[str, Any], position: int) -> object:
    file = open(path, mode, **options)  # noqa: SIM115
    if position:
        file.seek(position)
    return file


def _blank(native: Any, kind: type) -> object:
    return native.__new__(kind)


def _fill(obj: Any, state: tuple[dict[str, object], dict[str, object], list[Any] | None]) -> None:
    attributes, slots, content = state
    if content:
        dict.update(obj, content) if issubclass(type(obj), dict) else list.extend(obj, content)
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def _imported(name: str) -> object:
    __import__(name)
    return sys.modules[name]


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _cached(function: Callable[..., object], options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


def _same(value: object) -> object:
    return value
