"""Tells where a class or function comes from, and what a function holds."""

import types
from contextlib import suppress

LIBRARIES = {
    "builtins",
    "abc",
    "torch",
    "transformers",
    "peft",
    "trl",
    "sentence_transformers",
    "accelerate",
    "bitsandbytes",
    "timm",
    "kernels",
    "hf_sentinel",
}


def top_package(module: object) -> str:
    """Return the first part of a module's name."""
    return str(module).partition(".")[0]


def package_of(code: object) -> str:
    """Return the package that defines `code`. A function's globals tell, since `functools.wraps` forges its module."""
    if isinstance(code, types.FunctionType):
        return top_package(code.__globals__.get("__name__", code.__module__))
    return top_package((code if isinstance(code, type) else type(code)).__module__)


def closure_of(function: types.FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found
