"""Replacing attributes of live objects and classes, and putting every one back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[object, str, object, object]] = []
        self._wrappers: list[list[Callable[..., object]]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT), _ABSENT))
        _store(owner, name, value)

    def around(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Have `wrapper` called in the method's place, with the original method and then the arguments.

        Other code may wrap the method again, or keep a reference to it. Its patch then outlives ours, and ours only
        passes the call on.
        """
        original, active = getattr(owner, name), [wrapper]

        def call(*args: object, **kwargs: object) -> object:
            return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

        patched: Any = functools.update_wrapper(call, original, updated=())
        patched.sentinel_original = unpatched(original)
        patched.sentinel_added = original.sentinel_added if _is_ours(original) else name not in vars(owner)
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT), patched))
        self._wrappers.append(active)
        _store(owner, name, patched)

    def undo(self) -> None:
        while self._wrappers:
            self._wrappers.pop().clear()
        while self._undo:
            owner, name, before, wrapper = self._undo.pop()
            if wrapper is _ABSENT or vars(owner).get(name) is wrapper:
                _store(owner, name, before)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _store(owner: object, name: str, value: object) -> None:
    """An instance's own `__setattr__` is bypassed, since it is somebody else's code."""
    if not isinstance(owner, type):
        vars(owner).pop(name, None) if value is _ABSENT else vars(owner).update({name: value})
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def unpatched(value: Any) -> Any:
    """The method that our wrappers stand around. `functools.wraps` copies our mark to other people's wrappers."""
    return value.sentinel_original if _is_ours(value) else value


def _is_ours(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__ is globals()


def is_written_in(module: str, method: object) -> bool:
    """Whether the method, under any wrappers of ours, is that module's own code and no patch or override of it."""
    return getattr(unpatched(method), "__globals__", {}).get("__name__") == module


def own_attributes(owner: object) -> dict[str, object]:
    """The object's attributes as they were before any patch of ours."""
    kept = {name: value for name, value in vars(owner).items() if not (_is_ours(value) and value.sentinel_added)}
    return {name: unpatched(value) for name, value in kept.items()}


def argument(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> Any:
    """One argument of a wrapped call, however it was passed. None if it was not."""
    return args[position] if position < len(args) else kwargs.get(name)


def with_argument(
    args: tuple[object, ...], kwargs: dict[str, object], position: int, name: str, value: object
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The arguments of a wrapped call, with one of them replaced."""
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value} if name in kwargs else kwargs
