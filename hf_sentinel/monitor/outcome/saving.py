"""Judges whether what a run learns is what it saves: before step 1, in its first pass, and at its first checkpoint."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_sentinel.checkpoints.dry_save import DrySave, dry_save, innermost, is_adapted, saves_as_stock
from hf_sentinel.checkpoints.losses import lost_tensors
from hf_sentinel.checkpoints.tensors import IndexMatch, match_index, trained_tensors
from hf_sentinel.checkpoints.unsaved_layers import changed_layers, keeps_statistics, unsaved_layers
from hf_sentinel.frameworks import current_terms
from hf_sentinel.messages import counted, survived
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.patches import Patches
from hf_sentinel.probe.wrappers import is_compiled
from hf_sentinel.rules.base import Ruling
from hf_sentinel.rules.checkpoints.best_is_worst import BestIsWorst
from hf_sentinel.rules.checkpoints.new_layer_not_saved import NewLayerNotSaved
from hf_sentinel.rules.checkpoints.save_fails import SaveFails
from hf_sentinel.rules.checkpoints.weights_not_saved import WeightsNotSaved
from hf_sentinel.trainers.callers import SAVING_CALLS, names_in_callbacks, names_in_callers
from hf_sentinel.trainers.hooks import HookedCall, TrainerListener
from hf_sentinel.trainers.stock import StockTrainer

_UNCHECKED = "the save could not be checked"
_STEERING = {"should_save", "should_training_stop", "config", "generation_config", "data"}
"""A callback that refers to one of these may call a save off, or mend the model before it."""
_OWN_SAVING = {"save", "save_file", "merge_and_unload"}
"""Code that refers to one of these may save what Trainer leaves out."""


class SaveWatch(TrainerListener):
    def __init__(self, attempt: Attempt, adapter: StockTrainer, output_dir: Path) -> None:
        self._attempt, self._adapter, self._output_dir = attempt, adapter, output_dir
        self._warn = attempt.decisions.advise
        self._trainer, self._args = adapter.trainer, adapter.trainer.args
        self._written: dict[str, set[str]] = {}
        self._lost: list[str] = []
        """The trained tensors that the dry save has shown to be lost."""
        self._lost_layers: list[str] = []
        self._will_fail = False
        self._index: IndexMatch | None = None
        self._trained_count = 0
        self._last_step: int | None = None
        self._first_pass = Patches()

    def close(self) -> None:
        self._first_pass.undo()

    @contextmanager
    def trying(self) -> Iterator[Callable[[], list[Ruling]]]:
        """Try the save during the block, on the first rank. The yielded function returns what is wrong with it."""
        attempt, dry = self._attempt, None
        is_checked = attempt.config.preflight and attempt.ranks.connected and attempt.ranks.leads
        with ExitStack() as cleanup:
            with survived(_UNCHECKED):
                if is_checked and saves_as_stock(self._adapter) and self._may_save():
                    dry = cleanup.enter_context(dry_save(self._adapter))
            yield lambda: self._rulings(dry) if is_checked else []

    def _rulings(self, dry: Callable[[], DrySave] | None) -> list[Ruling]:
        args, found = self._args, list[Ruling]()
        with survived(_UNCHECKED):
            if args.metric_for_best_model and (args.load_best_model_at_end or args.save_strategy == "best"):
                advice = BestIsWorst().advise(args.metric_for_best_model, bool(args.greater_is_better))
                found += [(BestIsWorst(), advice)] if advice else []
            found += self._judge(dry()) if dry else []
        return found

    def _may_save(self) -> bool:
        """Tell whether the model is likely to be saved as the trainer would. In a notebook, a later cell may do it."""
        if self._args.save_strategy != "no":
            return True
        names, model = names_in_callers(), self._trainer.model
        if "save_model" in names or not hasattr(model, "save_pretrained"):
            return "save_model" in names
        is_likely = is_adapted(model) or "ipykernel" in sys.modules or not SAVING_CALLS.isdisjoint(names)
        return is_likely and _OWN_SAVING.isdisjoint(names)

    def _judge(self, dry: DrySave) -> Iterator[Ruling]:
        model, scheduled = self._trainer.model, self._args.save_strategy != "no"
        if dry.failure:
            certain = self._args.save_strategy in ("steps", "epoch") and not self._adapter.is_sharded
            certain = certain and _STEERING.isdisjoint(names_in_callbacks(self._trainer))
            self._will_fail = True
            yield SaveFails(), SaveFails().advise(*dry.failure, scheduled=scheduled, certain=certain)
        self._written = dry.written or {}
        if dry.written is None or not _OWN_SAVING.isdisjoint(names_in_callbacks(self._trainer)):
            return
        for lost in lost_tensors(model, trained_tensors(model, self._trainer.optimizer), dry):
            self._lost += lost.names
            yield WeightsNotSaved(), lost.advice
        if is_adapted(model) and not current_terms() and (changed := changed_layers(model)):  # A framework keeps track.
            base = innermost(model).name_or_path
            yield WeightsNotSaved(), WeightsNotSaved().base_changed(changed, base, self._output_dir / "base")
        is_eager = not (self._args.torch_compile or any(map(is_compiled, model.modules())))
        if is_adapted(model) and is_eager and not self._lost:
            guard = self._attempt.admission.guard
            head = guard and guard.checker.contract.weights.frozen_head  # Another rule reports it.
            unsaved = unsaved_layers(model, dry.written)
            if layers := {path: layer for path, layer in unsaved.items() if path.partition(".")[0] != head}:
                _FirstPass(layers, self._after_first_pass).listen_to(self._trainer, self._first_pass)

    def _after_first_pass(self, used: dict[str, nn.Module]) -> None:
        self._first_pass.undo()
        self._lost_layers = list(used)
        if new := [path for path, layer in used.items() if not keeps_statistics(layer)]:
            self._warn(NewLayerNotSaved(), NewLayerNotSaved().advise(new))
        if norms := [path for path in used if path not in new]:
            self._warn(WeightsNotSaved(), WeightsNotSaved().statistics_left_out(norms))

    def on_saved(self, _: object) -> None:
        """Hold a checkpoint's index against the trained tensors, if it is the first since those were chosen."""
        self._last_step = self._trainer.state.global_step
        if self._attempt.ranks.rank:
            return
        with survived("the checkpoint could not be checked"):
            model, folder = self._trainer.model, self._output_dir / f"checkpoint-{self._last_step}"
            trained = trained_tensors(model, self._trainer.optimizer)
            if len(trained) == self._trained_count:
                return
            self._trained_count = len(trained)
            index = self._index = match_index(folder, model, trained, self._written) if trained else None
            if index and index.is_short and not self._lost:
                rule = WeightsNotSaved()
                self._warn(rule, rule.lacking(folder.name, index.unmatched, sharded=self._adapter.is_sharded))

    def summary(self) -> str:
        """Say in one clause what has been saved. This asks no other rank, and only the first has read the index."""
        if self._last_step is None:
            if self._will_fail:
                return "no checkpoint was written, and trainer.save_model() will fail"
            if self._lost:
                return f"no checkpoint was written, and a save will lose {counted(len(self._lost), 'trained tensor')}"
            return "no checkpoint was written during train()"
        name, index, step = f"checkpoint-{self._last_step}", self._index, self._trainer.state.global_step
        if self._lost:
            return f"{name} will not load back {counted(len(self._lost), 'trained tensor')}"
        if index and index.is_short:
            return f"{name} lacks {counted(len(index.unmatched), 'trained tensor')}"
        if self._lost_layers:
            return f"{name} lacks {counted(len(self._lost_layers), 'layer')} that the adapter needs"
        best = self._trainer.state.best_model_checkpoint
        if best and (self._args.load_best_model_at_end or not (self._output_dir / name).is_dir()):
            name, when = Path(best).name, "the best"
        else:
            later = step - self._last_step
            when = f"{counted(later, 'step')} before the end" if later else "the last step"
        if index and not index.unmatched:
            return f"{name} ({when}) holds all {counted(self._trained_count, 'trained tensor')}"
        return f"{name} ({when}) was written; its tensors were not checked"


class _FirstPass(TrainerListener):
    """Sees which layers feed the loss, and which update their statistics, in the pass that training makes anyway."""

    def __init__(self, layers: dict[str, nn.Module], tell: Callable[[dict[str, nn.Module]], None]) -> None:
        self._layers, self._tell, self._used = layers, tell, set[str]()

    def around_step(self, call: HookedCall) -> Any:
        with ExitStack() as hooks:
            for path, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._after_layer, path)))
            loss = call()
        with survived("the new layers could not be checked"):
            self._tell({path: layer for path, layer in self._layers.items() if path in self._used})
        return loss

    def _after_layer(self, path: str, layer: nn.Module, inputs: object, output: object) -> None:
        if keeps_statistics(layer):
            self._used.update([path] if layer.training and layer.momentum != 0 else [])
        elif isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda gradient: None if gradient is None else self._used.add(path))
        elif torch.is_grad_enabled():  # Nothing before it trains, so no gradient will tell.
            self._used.add(path)
