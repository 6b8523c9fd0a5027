"""Fused kernels need a GPU, and compute what the stock layers do. So a child process gets the stock layers.

Liger, Unsloth and hub kernels patch a process in three ways. What they set on a library's class or module is absent
from a fresh process, and is taken out of a fork. What they bind on an instance, and the classes that they swap in, are
undone as a capsule is unpacked.
"""

import functools
import importlib.util
import pkgutil
import sys
import types
from collections.abc import Iterable
from pathlib import PurePath

from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel

from hf_sentinel.probe.wrappers import unwrapped_function

_PACKAGES = {"liger_kernel", "unsloth", "unsloth_zoo"}
_PATCHED_PACKAGES = {"torch", "transformers", "trl", "peft"}
_PACKING_ARGUMENTS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")


def is_kernel_code(code: object) -> bool:
    """Tell whether a class, function or method belongs to a kernel library, even behind `functools.wraps`."""
    if isinstance(code, types.MethodType):
        function, owner = unwrapped_function(code.__func__), code.__self__
        from_hub = isinstance(owner, nn.Module) and "_kernel_repo" in vars(owner)
        return (from_hub and getattr(function, "__name__", "") == "forward") or is_kernel_code(function)
    if isinstance(code, type):
        home = getattr(sys.modules.get(code.__module__), "__dict__", {})
    elif isinstance(code, types.FunctionType):
        home = code.__globals__
    else:
        return False
    return is_kernel_module(str(home.get("__name__")), str(home.get("__file__")))


@functools.cache
def is_kernel_module(name: str, file: str) -> bool:
    folders = set(PurePath(file).parts)
    from_hub = {"snapshots", "build"} <= folders  # Older versions of `kernels` leave no mark on the layer.
    return name.partition(".")[0] in _PACKAGES or "unsloth_compiled_cache" in folders or from_hub


def hides_stock_method(owner: object, name: str) -> bool:
    return callable(value := vars(owner)[name]) and is_kernel_code(value) and callable(getattr(type(owner), name, None))


def stock_name(replacement: object) -> str | None:
    """Return the name in a library that a kernel was put under. In a fresh process it names the original."""
    for home, module in list(sys.modules.items()):
        if home.partition(".")[0] in _PATCHED_PACKAGES and isinstance(module, types.ModuleType):
            for name, value in list(vars(module).items()):
                # A library may also import the replacement, under its own name.
                if value is replacement and "liger" not in name.lower() and "unsloth" not in name.lower():
                    return f"{home}:{name}"
    return None


def take_kernels_out() -> None:
    """In a fork, replace fused kernels by the stock code from a fresh run of its file. Every other patch stays."""
    for name, home in list(sys.modules.items()):
        if name.partition(".")[0] not in _PATCHED_PACKAGES or type(home) is not types.ModuleType:
            continue
        classes = [one for one in vars(home).values() if type(one) is type and one.__module__ == name]
        owners: list[type | types.ModuleType] = [home, *classes]
        fused = [(owner, key) for owner in owners for key, one in vars(owner).items() if _is_kernel(one)]
        if fused and home.__spec__ and home.__spec__.loader:
            home.__spec__.loader.exec_module(fresh := importlib.util.module_from_spec(home.__spec__))
            for owner, key in fused:
                stock = fresh if owner is home else getattr(fresh, owner.__name__)
                setattr(owner, key, getattr(stock, key, vars(owner)[key]))
            vars(fresh).update(vars(home))  # The stock code must call the run's other patches.


def _is_kernel(value: object) -> bool:
    """Tell whether a value is kernel code, without reading an attribute, on which some objects warn or import."""
    return type(value) in (type, types.FunctionType) and is_kernel_code(value)


def stock_forward(module: nn.Module) -> types.MethodType:
    return types.MethodType(type(module).forward, module)


def call_by_name(name: str, /, *args: object, **kwargs: object) -> object:
    """Call a kernel that has no stock equivalent. Its library is imported only now, since that may need a GPU."""
    return pkgutil.resolve_name(name)(*args, **kwargs)


class SwappedLayer(nn.Module):
    """Holds the state of a layer of a kernel library, until `put_stock_layers_back` gives it a class."""

    kernel_class: str

    def forward(self, *args: object, **kwargs: object) -> object:
        """Run the stock layer's `forward` for a hook that was bound earlier, or the kernel's if no stock layer fits."""
        if type(self) is SwappedLayer:
            self.__class__ = pkgutil.resolve_name(self.kernel_class)
        return type(self).forward(self, *args, **kwargs)


def put_stock_layers_back(modules: Iterable[nn.Module]) -> None:
    """Give each swapped layer the class that a fresh model of the same config has in its place."""
    for model in modules:
        if isinstance(model, PreTrainedModel) and any(type(layer) is SwappedLayer for layer in model.modules()):
            with init_empty_weights(include_buffers=False):
                _take_classes(model, type(model)(model.config))


def _take_classes(module: nn.Module, stock: nn.Module) -> None:
    for name, child in module.named_children():
        _take_classes(child, stock._modules.get(name) or stock)  # An adapter's wrapper adds levels of its own.
    if type(module) is SwappedLayer:
        module.__class__ = type(stock)
        module._modules, module._buffers = stock._modules | module._modules, module._buffers | stock._buffers
        module.__dict__ = vars(stock) | vars(module)


def is_recurrent(module: nn.Module) -> bool:
    """Tell whether a layer is Mamba, linear attention or the like, which begin with a convolution over each channel."""
    return any(isinstance(child, nn.Conv1d) and child.groups == child.in_channels > 1 for child in module.children())


def without_packing(
    module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Drop the arguments of packing, as a hook on a recurrent layer. Only its kernel can keep packed rows apart."""
    return args, {name: value for name, value in kwargs.items() if name not in _PACKING_ARGUMENTS}
