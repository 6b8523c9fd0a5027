"""A CPU stand-in for a CUDA device-side assert: late, wordless about the value, and fatal to the device for good."""

import os
import threading
import weakref
from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_sentinel.probe import bounds

HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
TEXTS = {
    "assert": "CUDA error: device-side assert triggered" + HINT,
    "cublas": "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "cudnn": "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "triton": "Triton Error [CUDA]: device-side assert triggered",
    "illegal": "CUDA error: an illegal memory access was encountered",
    "pinning": "Caught RuntimeError in pin memory thread for device 0.\nCUDA error: device-side assert triggered",
    "allocation": "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "nccl": "NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "rocm": "HIP error: unspecified launch failure",
}
UNRELATED = "CUDA error: invalid device ordinal" + HINT
_THREAD = "block: [3,0,0], thread: [64,0,0] Assertion"
LINES = {
    "linux": f"/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1553: indexSelectLargeIndex: {_THREAD} `srcIndex < "
    "srcSelectDimSize` failed.\n",
    "windows": f"C:\\pytorch\\aten\\src\\ATen\\native\\cuda\\Loss.cu:250: {_THREAD} `t >= 0 && t < n_classes` "
    "failed.\r\n",
    "triton": f"unknown:0: unknown: {_THREAD} `index out of bounds: 0 <= tmp4 < 32000` failed.\n",
    "rocm": "",
}
_PLACES = {"backward": "backward", "loss": "_local_scalar_dense", "optimizer": "_fused_adamw", "next": ""}
# A dispatch mode sees none of these on CPU tensors, and nothing at all in other threads.
_READS = ("tolist", "numpy", "cpu", "to", "item", "pin_memory", "__bool__", "__repr__", "__reduce_ex__")
_CALLS = [(torch, "manual_seed"), (torch.cuda, "synchronize"), (torch.cuda, "empty_cache")]


class FakeCuda(TorchDispatchMode):
    """Use as a context manager around the run.

    A fault surfaces `late` forward passes after its own, at `place`: the next operation, the backward pass, the
    read of the loss, the optimizer, or the "copy" of a later batch. `abort` is when a watchdog kills the process:
    "before" or "after" the exception, or when a tensor is "freed"; "exit" is a library's `exit(1)`.
    `corrupt_at` faults on that clean forward pass.
    """

    def __init__(
        self,
        model,
        *,
        late=0,
        place="next",
        text="assert",
        line="linux",
        error=RuntimeError,
        abort=None,
        corrupt_at=None,
    ):
        super().__init__()
        self.model, self.late, self.place, self.text, self.line = model, late, place, text, line
        self.error, self.abort, self.corrupt_at = error, abort, corrupt_at
        self.broken, self.touches = False, []
        self._storages, self._passes, self._faulted_at = weakref.WeakSet(), 0, None

    def join(self, values):
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor):
                self._storages.add(value.untyped_storage())

    def holds(self, values):
        return any(isinstance(v, torch.Tensor) and v.untyped_storage() in self._storages for v in tree_leaves(values))

    def __enter__(self):
        import accelerate.data_loader as loaders

        self._stack = stack = ExitStack()
        self.join([*self.model.parameters(), *self.model.buffers()])
        stack.enter_context(mock.patch.object(loaders, "send_to_device", self._copy))
        for name in _READS:
            stack.enter_context(mock.patch.object(torch.Tensor, name, self._guarded(getattr(torch.Tensor, name), name)))
        for owner, name in _CALLS:
            stack.enter_context(mock.patch.object(owner, name, self._guarded(getattr(owner, name), name, always=True)))
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self._stack.close()
        if self.broken and self.abort == "after":
            self._watchdog()

    def _copy(self, batch, *_, **__):
        self._surface_if_due("copy", "copy")
        moved = {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
        self.join(moved)
        return moved

    def _guarded(self, original, name, always=False):
        def guarded(*args, **kwargs):
            if self.broken and (always or self.holds(args[:1])):
                self._touch(name)
            return original(*args, **kwargs)

        return guarded

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self.holds((args, kwargs)):
            return op(*args, **kwargs)
        if self.broken:
            self._touch(str(op))
        self._surface_if_due(_PLACES.get(self.place), str(op))
        if op.overloadpacket in bounds.CHECKED or op.overloadpacket is torch.ops.aten.embedding_dense_backward:
            args = self._without_bad_indices(op, args)
        if op.overloadpacket is torch.ops.aten.nll_loss_backward:
            args = (*args[:2], torch.zeros_like(args[2]), *args[3:]) if self._faulted_at is not None else args
        if op.overloadpacket is torch.ops.aten.nll_loss_forward:
            self._passes += 1
            if self._passes == self.corrupt_at:
                self._faulted_at = self._passes - 1
        result = op(*args, **kwargs)
        self.join(result)
        return result

    def _without_bad_indices(self, op, args):
        """The faulty kernel returns garbage of the right shape, and says nothing yet."""
        if op.overloadpacket is torch.ops.aten.embedding_dense_backward:
            return (args[0], args[1].clamp(0, args[2] - 1), *args[2:])
        try:
            bounds.check(op, args, lambda _: True)
        except bounds.OutOfBounds:
            self._faulted_at = self._passes if self._faulted_at is None else self._faulted_at

            def zeroed(value):
                if isinstance(value, list):
                    return [zeroed(item) for item in value]
                return torch.zeros_like(value) if torch.is_tensor(value) and value.dtype == torch.int64 else value

            return (args[0], *map(zeroed, args[1:]))
        return args

    def _surface_if_due(self, wanted, operation):
        if self.broken:
            self._touch(operation)
        due = self._faulted_at is not None and (not self.late or self._passes > self._faulted_at + self.late)
        if not due or wanted is None or wanted not in operation or (operation == "copy" and self.place != "copy"):
            return
        self.broken = True
        os.write(2, LINES[self.line].encode() * 600)
        if self.abort == "before":
            self._watchdog()
        if self.abort == "exit":
            os._exit(1)
        if self.abort == "freed":
            weakref.finalize(torch.empty(1), os.abort)
        self._raise()

    def _watchdog(self):
        thread = threading.Thread(target=os.abort)
        thread.start()
        thread.join()

    def _touch(self, what):
        self.touches.append(what)  # Counted, because a handler's `except Exception` would hide the error.
        self._raise()

    def _raise(self):
        error = self.error(TEXTS.get(self.text, self.text))
        error.error_code = 710
        raise error
