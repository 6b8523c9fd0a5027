"""Tells the user's modules from installed libraries, and notes what the run has changed in those libraries.

A spawned process imports the libraries afresh, so it has neither the run's settings in them nor its patches.
"""

import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

_NEVER_THE_USERS = {"torch", "transformers", "datasets", "accelerate", "peft", "trl", "_remote_module_non_scriptable"}
"""These count as libraries wherever they are. Torch 2.6 writes the last to a temporary folder as it is imported."""
_OURS = ("hf_sentinel", "_sentinel_", "sitecustomize")
_STANDARD = sys.stdlib_module_names - {"unittest"}
_PLAIN = {bool, int, float, str, type(None)}
_NO_CODE = {*_PLAIN, dict, list, tuple, set, types.ModuleType, types.GetSetDescriptorType, types.MethodDescriptorType}
_STANDARD_FOLDER = os.path.join(os.path.dirname(os.__file__), "")
_MOST_LAYERS = 10


class Changes(NamedTuple):
    """What may differ between one module and a fresh import of it."""

    settings: dict[str, object]
    """The plain values with names in capitals, such as Pillow's `LOAD_TRUNCATED_IMAGES`."""
    strangers: dict[tuple[str, str], frozenset[str]]
    """The other packages whose code it holds, by class and attribute. The class is "" for the module itself."""


_searched: dict[str, tuple[list[Mapping[str, object]], int, Changes]] = {}


def is_users_file(module: str, file: object) -> bool:
    if not isinstance(file, str) or "-packages" in file or file.startswith(_STANDARD_FOLDER):
        return False
    return file.endswith(".py") and not (module.partition(".")[0] in _NEVER_THE_USERS or module.startswith(_OURS))


def is_users(module: object) -> bool:
    names = _names_in(module)
    return names.get("__name__") == "__main__" or is_users_file(str(names.get("__name__")), names.get("__file__"))


def users_modules() -> list[types.ModuleType]:
    return [module for name, module in _modules() if is_users(module)]


def users_modules_still_running() -> list[str]:
    """Return the user's modules whose top level has not ended. It may be that very code which is training."""
    specs = {module.__name__: vars(module).get("__spec__") for module in users_modules()}
    return [name for name, spec in specs.items() if getattr(spec, "_initializing", False)]


def changes_by_module() -> dict[str, Changes]:
    """Return the changes. In the standard library, which many libraries patch, only the user's own patches count."""
    modules = {name: module for name, module in _modules() if not name.startswith(_OURS)}
    users = {name.partition(".")[0] for name, module in modules.items() if is_users(module)}
    found = {name: changes_in(module) for name, module in modules.items() if not is_users(module)}
    for name in [name for name in found if name.partition(".")[0] in _STANDARD]:
        found[name] = Changes({}, {place: by for place, by in found[name].strangers.items() if by & users})
    return {name: changes for name, changes in found.items() if any(changes)}


def changes_in(module: types.ModuleType) -> Changes:
    """Search a module, unless it and its classes hold the same objects as at the last search."""
    name = (names := _names_in(module))["__name__"]
    if name not in _searched or _searched[name][1] != _identities(_searched[name][0]):
        classes = {key: vars(one) for key, one in names.copy().items() if issubclass(type(one), type)}
        owners = {"": names} | {key: members for key, members in classes.items() if members.get("__module__") == name}
        _searched[name] = list(owners.values()), _identities(owners.values()), _search(name, owners)
    return _searched[name][2]


def _identities(owners: Iterable[Mapping[str, object]]) -> int:
    return hash(tuple([tuple(map(id, members.values())) for members in owners]))


def _search(home: str, owners: Mapping[str, Mapping[str, Any]]) -> Changes:
    its_globals = owners[""]
    package = home.partition(".")[0]
    strangers = {}
    for owner, members in owners.items():
        for name, value in list(members.items()):
            kind = type(value)
            if kind in _NO_CODE or (kind is types.FunctionType and value.__globals__ is its_globals):
                continue
            if others := _packages_of(value, package):
                strangers[owner, name] = others
    settings = {name: one for name, one in list(its_globals.items()) if type(one) in _PLAIN and _is_a_setting(name)}
    return Changes(settings, strangers)


def _is_a_setting(name: str) -> bool:
    return name.isupper() and not name.startswith("_")


def _packages_of(value: Any, home: str) -> frozenset[str]:
    """Return the packages besides `home` that wrote a callable, or any callable that it wraps."""
    found = set()
    for _ in range(_MOST_LAYERS):
        kind = type(value)
        if kind is types.FunctionType:
            module, value = value.__globals__.get("__name__"), vars(value).get("__wrapped__")
        elif kind in (staticmethod, classmethod, types.MethodType):
            module, value = home, value.__func__
        elif kind in (property, functools.partial, functools.partialmethod):
            module, value = home, value.fget if kind is property else value.func
        elif callable(value):
            module, value = vars(value if issubclass(kind, type) else kind).get("__module__", home), None
        else:
            break
        if (package := str(module).partition(".")[0]) != home and package not in _STANDARD:
            found |= set() if package.startswith(_OURS) else {package}
    return frozenset(found)


def _modules() -> Iterator[tuple[str, types.ModuleType]]:
    return ((name, module) for name, module in sys.modules.copy().items() if _names_in(module).get("__name__") == name)


def _names_in(module: object) -> dict[str, Any]:
    """Return a module's names without waking a lazy one."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
