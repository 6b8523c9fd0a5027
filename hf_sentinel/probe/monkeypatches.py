"""Finds the patches that this process has put in the place of library code that a step runs.

The search starts at the step's methods, and follows each name that their bytecode mentions into classes, modules and
tables of functions. Code found there is a patch unless a library wrote it, or the file that holds it imports it.
"""

import functools
import inspect
import os
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_sentinel.hosts import throwaway
from hf_sentinel.messages import InputError, listed
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.destination import Destination
from hf_sentinel.probe.inspection import LIBRARIES, closure_of, package_of, top_package
from hf_sentinel.probe.kernels import is_kernel_code, is_kernel_module
from hf_sentinel.probe.packing import FUSED

_KNOWN = (LIBRARIES | {"deepspeed", "huggingface_hub", "numpy"} | sys.stdlib_module_names) - {"unittest"}
_SEARCHED = ("torch.nn.", "transformers.", "peft.", "trl.", "sentence_transformers.")
_CALLED_BY_PYTHON = ("__init__", "__call__", "__getitem__")
_USED_IN_A_PASS = (nn.modules.loss._Loss, torch.autograd.Function)
"""The search follows only these classes. A step mentions others mostly for `isinstance`, and they lead everywhere."""
_NOT_PART_OF_A_STEP = {"__init__", "train", "log"}
"""In a step these names are methods of a loss, a model and a tensor, and not those of the trainer."""
_IMPORT = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)
_PART = "patch"
_UNPICKLED = "<dynamic-code>"
"""cloudpickle puts this in the place of a function's file name, so only the run's process knows where it is from."""

Owner = type | types.ModuleType


class Patch(NamedTuple):
    owner: Owner
    name: str
    value: Any
    """This is the code that was put in or, for a table of functions, the entries that were put in."""

    @property
    def is_kernel(self) -> bool:
        """Tell whether the patch is a fused kernel, which computes what the stock code does, or lies inside one."""
        home = sys.modules.get(self.owner.__module__) if isinstance(self.owner, type) else self.owner
        if home and is_kernel_module(home.__name__, str(getattr(home, "__file__", None))):
            return True
        return all(map(_is_kernel, self.value.values() if isinstance(self.value, dict) else [self.value]))

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def patches_of(objects: Iterable[object], methods: Iterable[str], functions: Iterable[object] = ()) -> list[Patch]:
    """Return the patches that a call of these methods on these objects, or of these functions, may reach."""
    return _Search({type(one): None for one in objects}, methods, functions).run()


def foreign_code(model: nn.Module, patches: Iterable[Patch]) -> list[object]:
    """Return the patches, and the hooks and functions on the model's layers, that are no library's and no kernel."""
    held = (
        value
        for module in model.modules()
        for store in (vars(module), module._forward_pre_hooks, module._forward_hooks)
        for value in store.values()
        if callable(value) and (inspect.isroutine(value) or isinstance(value, functools.partial))
    )
    attached = [value for value in held if _foreign_layers(value) and not _is_kernel(value)]
    return [*attached, *(patch.value for patch in patches if not patch.is_kernel)]


def is_recompiled(code: object) -> bool:
    """Tell whether a function has a module's globals and not its source, as after `exec` of an edited copy."""
    function = getattr(code, "__func__", code)
    # Dataclasses generate dunder methods.
    if not isinstance(function, types.FunctionType) or function.__name__.startswith("__"):
        return False
    if function.__code__.co_filename == _UNPICKLED:
        return False
    home = function.__globals__
    is_library = f"{home.get('__name__')}.".startswith(_SEARCHED)
    return is_library and os.path.basename(function.__code__.co_filename) != os.path.basename(home.get("__file__", ""))


def pack_patches(capsule: Capsule, patches: Iterable[Patch], shared: dict[str, object]) -> None:
    """Add every patch but the fused kernels to a capsule, since a new process imports the libraries afresh."""
    for patch in patches:
        if patch.is_kernel:
            capsule.differs(FUSED)
        else:
            capsule.differs(f"the run had patched {patch}")
            capsule.add(f"{_PART}.{patch}", (patch.owner, patch.name, _unnamed(patch.value)), shared)


def is_patched(capsule: Capsule) -> bool:
    return any(name.startswith(f"{_PART}.") for name in [*capsule.parts, *capsule.problems])


def apply_patches(capsule: Capsule, shared: dict[str, object], to: Destination) -> None:
    """Patch a new process as the run was patched. Raise if a patch is missing, since sound rows could then fail."""
    if throwaway.is_inside():  # A fork has them already.
        return
    if lost := [name.partition(".")[2] for name in capsule.problems if name.startswith(f"{_PART}.")]:
        raise InputError(f"the run had patched {listed(lost)} with code that cannot be pickled")
    for owner, name, value in capsule.load_all(_PART, shared, to).values():
        if isinstance(value, dict):
            getattr(owner, name).update(value)
        else:
            setattr(owner, name, value)


def _unnamed(value: Any) -> object:
    """Copy a patch without the name that `functools.wraps` gave it, under which pickle would find the original."""
    if not isinstance(value, types.FunctionType):
        return value
    copy = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    vars(copy).update(vars(value))
    return copy


class _Search:
    def __init__(self, classes: Iterable[type], methods: Iterable[str], functions: Iterable[object]) -> None:
        self._classes = {base: None for kind in classes for base in kind.__mro__}
        self._searched = (
            *_SEARCHED,
            *{f"{package_of(base)}." for base in self._classes if package_of(base) not in _KNOWN},
        )
        self._names, self._pending = set(methods), list(functions)
        self._followed: dict[int, object] = {}
        self._looked_up: set[tuple[Owner, str]] = set()
        self._patches: list[Patch] = []

    def run(self) -> list[Patch]:
        while True:
            while self._pending:
                self._follow(self._pending.pop())
            for kind in list(self._classes):
                self._look_up(kind, self._names)
            if not self._pending:
                return sorted(self._patches, key=str)

    def _is_searched(self, module: object) -> bool:
        return f"{module}.".startswith(self._searched)

    def _follow(self, value: object) -> None:
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        for layer in _layers(value):
            if isinstance(layer, types.FunctionType):
                self._follow_function(layer)
            elif not isinstance(layer, type):
                self._follow_class(type(layer))
            elif issubclass(layer, _USED_IN_A_PASS):
                self._follow_class(layer)

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__ if self._is_searched(kind.__module__) else ():
            self._classes[base] = None
            self._look_up(base, _CALLED_BY_PYTHON)

    def _follow_function(self, function: types.FunctionType) -> None:
        home, names = function.__globals__.get("__name__", ""), _names_in(function.__code__)
        if self._is_searched(home) or top_package(home) not in _KNOWN:
            self._names |= names - _NOT_PART_OF_A_STEP
            self._look_into(sys.modules.get(home, types), names, set())
            # A patch holds the original in its closure or its globals, and further patches may lie behind that.
            held = [*map(function.__globals__.get, names), *closure_of(function).values()]
            self._pending += [one for one in held if inspect.isfunction(one) and self._is_searched(one.__module__)]

    def _look_into(self, module: types.ModuleType, names: set[str], visited: set[types.ModuleType]) -> None:
        """Look the names up in a module and in the modules that it holds, as for `nn.functional.cross_entropy`."""
        visited.add(module)
        if self._is_searched(module.__name__):
            self._look_up(module, names)
        for name in names & vars(module).keys():
            if isinstance(inner := vars(module)[name], types.ModuleType) and inner not in visited:
                self._look_into(inner, names, visited)

    def _look_up(self, owner: Owner, names: Iterable[str]) -> None:
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        for name in vars(owner).keys() & names if self._is_searched(home) else ():
            if (owner, name) in self._looked_up:
                continue
            self._looked_up.add((owner, name))
            value = vars(owner)[name]
            is_table = type(value) in (dict, OrderedDict)
            entries = {key: item for key, item in value.items() if callable(item)} if is_table else {name: value}
            foreign = {key: item for key, item in entries.items() if _is_patch(item, key, home)}
            if foreign and _is_imported(owner):
                self._patches.append(Patch(owner, name, foreign if is_table else value))
            self._pending += entries.values()


def _is_patch(value: object, name: object, home: str) -> bool:
    if isinstance(value, functools.partial | functools.partialmethod):
        return getattr(value.func, "__name__", None) in (name, "__init__") or _is_patch(value.func, name, home)
    if name == "__new__" or not (callable(value) or isinstance(value, property | classmethod)):
        return False
    strangers = [
        layer for layer in _foreign_layers(value) if is_recompiled(layer) or package_of(layer) != top_package(home)
    ]
    return any(is_recompiled(one) or is_kernel_code(one) or package_of(one) not in _imports(home) for one in strangers)


def _is_imported(owner: Owner) -> bool:
    """Tell whether a new process finds a class or module by its name. Any other is pickled whole, with its patches."""
    if isinstance(owner, types.ModuleType):
        return owner.__name__ != "__main__"
    return owner.__module__ != "__main__" and "<locals>" not in owner.__qualname__


def _is_kernel(value: object) -> bool:
    return is_kernel_code(value) or {*map(is_kernel_code, _foreign_layers(value))} == {True}


def _foreign_layers(value: object) -> list[object]:
    return [layer for layer in _layers(value) if package_of(layer) not in _KNOWN or is_recompiled(layer)]


def _layers(value: object) -> Iterator[object]:
    """Yield a callable, and then each callable that it wraps."""
    for _ in range(20):
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, property | functools.partial | functools.partialmethod):
            value = value.fget if isinstance(value, property) else value.func
        elif value is None:
            return
        else:
            yield value
            is_plain = type(value) is types.FunctionType  # Most are, and `getattr_static` is slow.
            value = vars(value).get("__wrapped__") if is_plain else inspect.getattr_static(value, "__wrapped__", None)


@functools.cache
def _names_in(code: types.CodeType) -> set[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


@functools.cache
def _imports(module: str) -> set[str]:
    """Return the packages that a module's source imports."""
    with suppress(OSError, TypeError, KeyError):
        return set(_IMPORT.findall(inspect.getsource(sys.modules[module])))
    return set()
