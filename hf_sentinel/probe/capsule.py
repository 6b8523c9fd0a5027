"""A capsule holds a model without its weights, and its collators and loss, for another process."""

import copy
import io
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_sentinel.messages import one_line
from hf_sentinel.probe import unpacking
from hf_sentinel.probe.destination import WEIGHTLESS, Destination
from hf_sentinel.probe.packing import CappedBuffer, Packer
from hf_sentinel.report import secrets

_LARGEST_PART = 256 << 20

# Capsules of version 0.3 and earlier look for these functions here.
_shared_object, _member, _device = unpacking.shared_object, unpacking.member, unpacking.device_of
_weightless, _kept, _dense_linear = unpacking.weightless, unpacking.kept, unpacking.dense_linear
_blank, _same = unpacking.blank, unpacking.same


@dataclass(kw_only=True)
class Capsule:
    """Holds parts that are pickled one by one, so that a socket or generator spoils only the part that holds it."""

    parts: dict[str, bytes] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    """Each clause, such as "the run was compiled", says how a replay differs, so that its passing clears nothing."""
    precision: str = "no"
    device: str = "cpu"
    """The run used this kind of device."""
    has_metrics: bool = False
    """The run had a `compute_metrics`, so its evaluations asked for predictions as well as for the loss."""
    path: list[str] = field(default_factory=lambda: [os.path.abspath(entry) for entry in sys.path])
    folder: str = field(default_factory=os.getcwd)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Capsule()) | state)  # Capsules of earlier releases have fewer fields.

    @property
    def obstacle(self) -> str | None:
        """Say why no step can be replayed, or return None if one can."""
        for part in ("model", "loss", "trainer", "trainer.compute_loss_func", "trainer.compute_loss"):
            if part in self.problems:
                return f"the {part} cannot be pickled ({self.problems[part]})"
        return None

    def add(
        self,
        name: str,
        value: object,
        shared: Mapping[str, object],
        limit: int = _LARGEST_PART,
        left_out: Mapping[int, str] | None = None,
    ) -> None:
        """Pickle a part without its secrets, and without the objects whose ids `left_out` maps to their names."""
        value = secrets.REDACTED if secrets.note({name: value}) else value
        for holder in (trainer := shared.get("trainer"), getattr(trainer, "args", None)):
            secrets.note(getattr(holder, "__dict__", {}))
        known = None
        while known != len(secrets.known):  # A secret may have been packed before its name gave it away.
            known, buffer = len(secrets.known), CappedBuffer(limit)
            packer = Packer(buffer, shared, self.device, left_out or {}, name.startswith("collator."))
            try:
                packer.dump(value)
            except Exception as error:
                self.problems[name] = secrets.removed(one_line(error))
                return
        self.parts[name] = buffer.getvalue()
        self.differs(*sorted(packer.differences))
        if packer.left_weights_out and name != "model":
            self.differs(f"the weights in {name} were not recorded")

    def joined(self, others: Iterable["Capsule"]) -> "Capsule":
        """Return a copy of this capsule that also has the parts that other processes have packed."""
        whole = copy.copy(self)
        for other in others:
            whole.parts, whole.problems = whole.parts | other.parts, whole.problems | other.problems
            whole.differs(*other.differences)
        return whole

    def differs(self, *clauses: str) -> None:
        self.differences = list(dict.fromkeys([*self.differences, *clauses]))

    def load(self, name: str, shared: Mapping[str, object], to: Destination = WEIGHTLESS) -> Any:
        unpacker = unpacking.Unpacker(io.BytesIO(self.parts[name]), shared, to)
        value = unpacker.load()
        # The memo also has the modules that only a closure holds.
        if modules := [made for made in unpacker.memo.copy().values() if isinstance(made, nn.Module)]:
            settled = set(model.modules()) if isinstance(model := shared.get("model"), nn.Module) else set()
            to.settle([module for module in modules if module not in settled])
        return value

    def load_all(self, kind: str, shared: Mapping[str, object], to: Destination = WEIGHTLESS) -> dict[str, Any]:
        """Load the parts that are named `kind.KEY`, and return them by key."""
        keys = [name.partition(".")[2] for name in self.parts if name.startswith(f"{kind}.")]
        return {key: self.load(f"{kind}.{key}", shared, to) for key in keys}
