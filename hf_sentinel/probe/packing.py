"""Pickles one part of a capsule, without its weights, its secrets and whatever belongs to the user's process."""

import functools
import io
import pickle
import pkgutil
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import cloudpickle
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_sentinel import process
from hf_sentinel.hosts.libraries import is_users
from hf_sentinel.probe import kernels, sharding, unpacking
from hf_sentinel.probe.inspection import LIBRARIES
from hf_sentinel.probe.quantized import compute_dtype, is_quantized_linear
from hf_sentinel.probe.redaction import Redaction
from hf_sentinel.probe.wrappers import is_compiled, unwrapped, unwrapped_function

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

COMPILED, FUSED, QUANTIZED = "the run was compiled", "the run used fused kernels", "the run's weights were quantized"
SHARDED = "the run's weights were sharded"
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LARGEST_KEPT_TENSOR = 16 << 20
_OF_THE_PROCESS = {
    "_compiled_call_impl",
    "_is_accelerate_prepared",
    "_original_forward",
    "hf_device_map",
    "_kernel_repo",
}
"""These attributes of a module say how the user's process runs it, and are not packed."""

_Reduction = tuple[Callable[..., object], *tuple[object, ...]]


def _travels_whole(module: str) -> bool:
    """Tell whether a module's code is packed itself, with its globals as they are now.

    Without a fork, a new interpreter decides which rows fail. Importing a file of the user's there would run that file
    again, and lose what the script has set in it.
    """
    is_the_users = module != "__main__" and is_users(sys.modules.get(module))
    return is_the_users and not (process.can_fork() or module.startswith("transformers_modules"))


class CappedBuffer(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: "ReadableBuffer") -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise pickle.PicklingError(f"it is larger than {self._limit >> 20} MB")
        return super().write(data)


class Packer(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, shared: Mapping[str, object], device: str, left_out: Mapping[int, str], collates: bool
    ) -> None:
        super().__init__(file)
        self._redaction, self._collates = Redaction(left_out), collates
        self.persistent_id = self._redaction.replacement
        self.differences: set[str] = set()
        self.left_weights_out = self._is_sharded = False
        self._whole: set[int] = set()
        """These are the ids of the layers that have been searched for shards."""
        self._model, self._device = shared.get("model"), device
        self._shared = {id(value): name for name, value in shared.items() if value is not None}
        self._library_globals: dict[int, str] = {}
        self._left_behind: tuple[type, ...] = (torch.optim.Optimizer, torch.utils.data.DataLoader)
        if datasets := sys.modules.get("datasets"):
            self._left_behind += (datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset)

    @functools.cached_property
    def _members(self) -> dict[int, str]:
        """Map the ids of the model's layers and weights to their paths, so that a loss that holds one gets no copy."""
        if not isinstance(self._model, nn.Module):
            return {}
        model = unwrapped(self._model)
        members = [*model.named_modules(), *model.named_parameters()]
        return {id(member): path.replace("_orig_mod.", "").removesuffix("._orig_mod") for path, member in members}

    def reducer_override(self, obj: object) -> _Reduction:
        if name := self._shared.get(id(obj)):
            return unpacking.shared_object, (name,)
        if type(obj) is OrderedDict and id(obj) not in self._library_globals:  # Each layer has a dozen, for its hooks.
            return NotImplemented
        if isinstance(obj, nn.Module | nn.Parameter) and id(obj) in self._members:
            return unpacking.member, (self._model, self._members[id(obj)])
        if isinstance(obj, type | types.FunctionType | types.MethodType):
            return self._reduce_code(obj)
        # `torch.backends` is such a module.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return pkgutil.resolve_name, (obj.__name__,)
        if isinstance(obj, types.ModuleType) and _travels_whole(obj.__name__):
            return types.ModuleType, (obj.__name__,), {key: one for key, one in vars(obj).items() if key[:2] != "__"}
        if place := self._library_globals.get(id(obj)):
            return pkgutil.resolve_name, (place,)
        if isinstance(obj, _LOCKS):
            return threading.RLock, ()
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, nn.Module):
            return self._reduce_module(obj)
        if isinstance(obj, ModelHook):  # It moves tensors between devices, and the child has only one.
            return ModelHook, ()
        if isinstance(obj, Accelerator):
            return unpacking.shared_object, ("accelerator",)
        if isinstance(obj, self._left_behind):
            return unpacking.shared_object, ("nothing",)
        if isinstance(obj, PreTrainedTokenizerBase):
            self._redaction.pass_over_vocabulary(obj)
        if isinstance(obj, torch.device):
            return unpacking.device_of, (self._is_the_runs(obj),)
        return super().reducer_override(obj)

    def _is_the_runs(self, device: torch.device) -> bool:
        return device.type != "cpu" or self._device == "cpu"

    def _reduce_code(self, code: type | types.FunctionType | types.MethodType) -> _Reduction:
        if isinstance(code, types.MethodType):
            if isinstance(code.__self__, nn.Module) and kernels.is_kernel_code(code):
                self.differences.add(FUSED)
                return kernels.stock_forward, (code.__self__,)
        elif kernels.is_kernel_code(code):
            if self._collates:
                return self._reduce_by_value(code)
            self.differences.add(FUSED)
            if name := kernels.stock_name(code):
                return pkgutil.resolve_name, (name,)
            if not isinstance(code, type):
                return functools.partial, (kernels.call_by_name, f"{code.__module__}:{code.__qualname__}")
        elif isinstance(code, types.FunctionType):
            if (inner := unwrapped_function(code)) is not code:
                self.differences |= {COMPILED} if is_compiled(code) else set()
                return unpacking.same, (inner,)
            self._note_library_globals(code)
        if not isinstance(code, types.MethodType) and _travels_whole(code.__module__):
            return self._reduce_by_value(code)
        return super().reducer_override(code)

    def _reduce_by_value(self, code: type | types.FunctionType) -> _Reduction:
        """Pack the code itself. A kernel library's collator needs no GPU, but importing that library may."""
        home = sys.modules.get(code.__module__)
        if home is None or home.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(code)
        cloudpickle.register_pickle_by_value(home)
        try:
            return super().reducer_override(code)
        finally:
            cloudpickle.unregister_pickle_by_value(home)

    def _note_library_globals(self, function: types.FunctionType) -> None:
        """Note the globals of a library's function, such as a context variable, to be shared and not copied."""
        module = function.__globals__.get("__name__", "")
        if module.partition(".")[0] in LIBRARIES or "-packages" in (function.__globals__.get("__file__") or ""):
            for name in function.__code__.co_names:
                value = function.__globals__.get(name)
                if value is not None and not callable(value) and not isinstance(value, types.ModuleType):
                    self._library_globals[id(value)] = f"{module}:{name}"

    def _reduce_tensor(self, tensor: torch.Tensor) -> _Reduction:
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter or tensor.is_meta or tensor.numel() * tensor.element_size() > _LARGEST_KEPT_TENSOR:
            self.left_weights_out = True
            shape = tuple(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 keeps the true shape aside.
            return unpacking.weightless, (shape, tensor.dtype, is_parameter, tensor.requires_grad)
        raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        is_the_runs = self._is_the_runs(tensor.device)
        return unpacking.kept, (raw.numpy().tobytes(), tuple(tensor.shape), tensor.dtype, is_the_runs)

    def _reduce_module(self, module: nn.Module) -> _Reduction:
        kind = sharding.own_class(module)
        if is_compiled(module):
            self.differences.add(COMPILED)
        if (inner := unwrapped(module)) is not module:
            return unpacking.same, (inner,)
        if is_quantized_linear(module):
            self.differences.add(QUANTIZED)
            biased = getattr(module, "bias", None) is not None
            return unpacking.dense_linear, (module.in_features, module.out_features, biased, compute_dtype(module))
        if not self._is_sharded and id(module) not in self._whole:  # The outermost module comes first.
            self._is_sharded = sharding.has_shards(module)
            self._whole.update(map(id, module.modules()))
            self.differences |= {SHARDED} if self._is_sharded else set()
        hooks = [getattr(kind, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__")]
        if any(not getattr(hook, "__module__", "torch").startswith("torch") for hook in hooks):
            return NotImplemented  # It has its own way to be pickled.
        fused = {name for name in vars(module) if kernels.hides_stock_method(module, name)}
        whole, dropped = sharding.unsharded_state(module) if self._is_sharded else vars(module), _OF_THE_PROCESS | fused
        state = {name: value for name, value in whole.items() if name not in dropped}
        if fused or kernels.is_kernel_code(kind.forward):
            self.differences.add(FUSED)
        if kernels.is_kernel_code(kind) and not isinstance(module, PreTrainedModel):
            return kernels.SwappedLayer, (), state | {"kernel_class": f"{kind.__module__}:{kind.__qualname__}"}
        return unpacking.blank, (kind,), state
