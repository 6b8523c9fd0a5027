"""Judges whether a resume, or a start beside earlier checkpoints, will do what was meant."""

import os
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from hf_sentinel.checkpoints import files
from hf_sentinel.checkpoints.arguments import Drawing, stored_arguments, stored_group_sizes
from hf_sentinel.checkpoints.dry_save import is_adapted
from hf_sentinel.checkpoints.tensors import trained_tensors
from hf_sentinel.messages import InputError, survived
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.recording.folder import records_of
from hf_sentinel.recording.record import Record
from hf_sentinel.report.fixes import Fix, Setting, Words
from hf_sentinel.rules.base import Advice, Ruling
from hf_sentinel.rules.checkpoints import FromWeights
from hf_sentinel.rules.checkpoints.checkpoint_incomplete import CheckpointIncomplete
from hf_sentinel.rules.checkpoints.resume_data_changed import ResumeDataChanged, same_dataset
from hf_sentinel.rules.checkpoints.resume_no_steps_left import ResumeNoStepsLeft
from hf_sentinel.rules.checkpoints.resume_overrides_settings import INTERVALS, ResumeOverridesSettings
from hf_sentinel.rules.checkpoints.resume_starts_over import ResumeStartsOver
from hf_sentinel.rules.checkpoints.resume_trains_other_weights import ResumeTrainsOtherWeights
from hf_sentinel.rules.checkpoints.weights_not_saved import WeightsNotSaved
from hf_sentinel.trainers.entry_points import Training
from hf_sentinel.trainers.hooks import HookedCall, TrainerListener
from hf_sentinel.trainers.stock import StockTrainer

RESUME_RULES = (
    CheckpointIncomplete(), ResumeStartsOver(), ResumeNoStepsLeft(), ResumeDataChanged(), ResumeOverridesSettings()
)  # fmt: skip
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state")
_SETTING_NAMES = {"devices": "the number of devices", "data_seed": "the seed"}


def incompleteness(adapter: StockTrainer, checkpoint: Path) -> Advice | None:
    """Return advice if a checkpoint is not whole. A trainer that loads in its own way may need other files."""
    if not checkpoint.is_dir() or adapter._is_own(*_LOADERS) or not (flaws := files.flaws_of(checkpoint)):
        return None
    # A sharded run reads its own files, and may do without a damaged copy of the gathered weights.
    certain = bool(flaws.unloadable) and not (adapter.is_sharded and files.state_of(checkpoint))
    whole = files.last_whole(checkpoint.parent)
    if whole and not flaws.unloadable and files.absent_parts(whole):  # It would do no better.
        whole = None
    return CheckpointIncomplete().advise(checkpoint, str(flaws), whole, loads=not flaws.unloadable, certain=certain)


class ResumeWatch(TrainerListener):
    def __init__(
        self,
        attempt: Attempt,
        adapter: StockTrainer,
        training: Training,
        identity: str,
    ) -> None:
        self._attempt, self._adapter, self._training = attempt, adapter, training
        self._trainer, self._args = adapter.trainer, adapter.trainer.args
        self._identity = identity
        self._replaced: dict[str, tuple[object, object]] = {}
        self._found: list[Ruling] = []

    def take_findings(self) -> list[Ruling]:
        found, self._found = self._found, []
        return found

    def around_optimizer_load(self, call: HookedCall) -> Any:
        """Stop if the stored optimizer does not fit, and note which of the optimizer's settings it replaces."""
        before: list[dict[str, object]] = []
        unfit: list[Ruling] = []
        with survived("the optimizer's settings could not be read"):
            before = _optimizer_settings(self._trainer) if call.value else []
            unfit = list(self._other_weights(Path(call.value))) if call.value else []
        self._attempt.decisions.rule_on(unfit)
        result = call()
        with survived("the optimizer's settings could not be read"):
            for asked, used in zip(before, _optimizer_settings(self._trainer) if before else ()):
                for name, value in asked.items():
                    # Code of the user's may schedule anything but the first rate, unless the arguments have set it.
                    is_given = name == "learning_rate" or value == getattr(self._args, name)
                    if is_given and used.get(name, value) != value:
                        self._replaced.setdefault(name, (value, used[name]))
        return result

    def _other_weights(self, checkpoint: Path) -> Iterator[Ruling]:
        optimizer = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        is_stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        if not is_stock or self._adapter.is_sharded or self._adapter._is_own(*_LOADERS):
            return
        stored, now = stored_group_sizes(checkpoint), [len(group["params"]) for group in optimizer.param_groups]
        if stored and stored != now and (checkpoint / "scheduler.pt").exists():  # Otherwise Trainer loads neither.
            yield ResumeTrainsOtherWeights(), ResumeTrainsOtherWeights().advise(stored, now, self._anew(checkpoint))

    def _anew(self, checkpoint: Path) -> FromWeights:
        model = self._trainer.model
        return FromWeights(checkpoint, is_adapted(model), hasattr(model, "from_pretrained"))

    def on_training_begun(self, _: object) -> None:
        state, checkpoint = self._trainer.state, self._training.resumed_from
        if self._attempt.ranks.rank:
            return
        with survived("the resume could not be checked"):
            self._found = list(self._resumed(Path(checkpoint)) if checkpoint else self._started_anew())
        if checkpoint and state.global_step >= state.max_steps:
            self._attempt.decisions.rule_on(self.take_findings())  # No batch will be drawn to say them at.

    def _started_anew(self) -> Iterator[Ruling]:
        args, rule, output = self._args, ResumeStartsOver(), Path(self._args.output_dir)
        if self._training.trial is not None or self._trainer.state.global_step:  # A subclass has resumed by itself.
            return
        saves = args.save_strategy != "no"
        last = files.last_whole(output) if saves or args.resume_from_checkpoint else None
        if given := args.resume_from_checkpoint:
            named = Path(given) if isinstance(given, str | os.PathLike) and files.state_of(Path(given)) else None
            if meant := named or last:
                yield rule, rule.not_passed(meant, overwrites=saves and last is not None)
        elif last and saves and not getattr(args, "overwrite_output_dir", False) and self._is_unfinished_twin(last):
            yield rule, rule.over_unfinished(last, files.step_of(str(last)), self._trainer.state.max_steps)

    def _is_unfinished_twin(self, checkpoint: Path) -> bool:
        """Tell whether a checkpoint is of a run like this one, which neither finished nor was ended on purpose."""
        state, earlier, steps = files.state_of(checkpoint), stored_arguments(checkpoint), self._trainer.state.max_steps
        if not (earlier and state["global_step"] < state["max_steps"] == steps):
            return False
        if (Drawing.of(earlier), earlier.learning_rate) != (Drawing.of(self._args), self._args.learning_rate):
            return False
        if writer := self._writer_of(checkpoint):
            same = (writer.meta.identity, writer.meta.train_rows) == (self._identity, self._attempt.row_count)
            return same and (not writer.ending or writer.ending.state == "failed" or bool(writer.told_to_end))
        # A run that stops early, or keeps only its best checkpoint, has finished before its last step.
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {}).get("args", {})
        return not (control.get("should_training_stop") or state.get("best_model_checkpoint"))

    def _resumed(self, checkpoint: Path) -> Iterator[Ruling]:
        args, state, name = self._args, self._trainer.state, checkpoint.name
        if advice := incompleteness(self._adapter, checkpoint):
            yield CheckpointIncomplete(), advice._replace(certain=False)  # Trainer has loaded it by now.
        if state.global_step >= state.max_steps:
            rule, epochs = ResumeNoStepsLeft(), None if args.max_steps > 0 else args.num_train_epochs
            yield rule, rule.advise(name, state.global_step, state.max_steps, epochs)
            return
        if missed := self._missed_weights():
            yield WeightsNotSaved(), WeightsNotSaved().not_loaded(name, missed)
        if not args.auto_find_batch_size and self._batch_size != args.per_device_train_batch_size:
            self._replaced["per_device_train_batch_size"] = args.per_device_train_batch_size, self._batch_size
        if not args.ignore_data_skip and (advice := self._changed_data(checkpoint)):
            yield ResumeDataChanged(), advice
        for setting, strategy in zip(INTERVALS, (args.save_strategy, args.eval_strategy, args.logging_strategy)):
            asked, used = getattr(args, setting), getattr(state, setting)
            if strategy == "steps" and asked >= 1 and asked != used:
                self._replaced[setting] = asked, used
        if self._replaced:
            yield ResumeOverridesSettings(), ResumeOverridesSettings().advise(self._replaced, self._anew(checkpoint))

    @property
    def _batch_size(self) -> int:
        """The size that each device really gets. Before version 5, Trainer takes it from the checkpoint."""
        return self._trainer._train_batch_size // max(self._args.n_gpu, 1)

    def _missed_weights(self) -> list[str]:
        """Return the trained tensors that Trainer has found under none of their names."""
        missing = set(self._training.missing_keys)
        trained = trained_tensors(self._trainer.model, self._trainer.optimizer) if missing else []
        return [tensor.names[0] for tensor in trained if missing.issuperset(tensor.names)]

    def _changed_data(self, checkpoint: Path) -> Advice | None:
        rule, step, now = ResumeDataChanged(), self._trainer.state.global_step, Drawing.of(self._args)
        earlier, writer = stored_arguments(checkpoint), self._writer_of(checkpoint)
        before = Drawing.of(earlier) if earlier else now
        if "per_device_train_batch_size" in self._replaced:
            before, now = (one._replace(per_device_train_batch_size=self._batch_size) for one in (before, now))
        resized = before.rows_per_step != now.rows_per_step and not self._args.auto_find_batch_size
        changes = _changes(before, now._replace(data_seed=before.data_seed)) if resized else []
        fix = _same_rows_per_step(before, now)
        loader, batches = self._trainer.callback_handler.train_dataloader, 0
        with suppress(TypeError):
            batches = len(loader) if isinstance(loader, Sized) else 0
        if not batches:
            rows = step * before.rows_per_step, step * now.rows_per_step
            return rule.in_stream(checkpoint.name, changes, rows, fix) if resized else None
        accumulation = now.gradient_accumulation_steps
        epochs, steps = divmod(step, -(-batches // accumulation))
        stopped, goes_on = files.state_of(checkpoint).get("epoch") or 0, epochs + steps * accumulation / batches
        moved = abs(goes_on - stopped) * batches / accumulation
        counts = writer.meta.train_rows if writer else None, self._attempt.row_count
        if counts[0] and counts[1] and counts[0] != counts[1]:
            changes, fix = [*changes, f"the dataset has gone from {counts[0]:,} rows to {counts[1]:,}"], same_dataset()
        elif earlier and not (writer or resized) and moved > 1:
            changes, fix = ["the dataset's length has changed"], same_dataset()
        elif not resized and steps and before.data_seed != now.data_seed:
            changes = _changes(now._replace(data_seed=before.data_seed), now)
            fix = Setting("seed" if earlier.data_seed is None else "data_seed", before.data_seed)
        has_moved = moved > 1e-6 and f"{stopped:.3g}" != f"{goes_on:.3g}"
        if not (changes and (has_moved or steps)):
            return None
        return rule.advise(checkpoint.name, changes, (stopped, goes_on) if has_moved else None, fix)

    def _writer_of(self, checkpoint: Path) -> Record | None:
        """Return the record of the last attempt that wrote a checkpoint, if it is still kept."""
        for attempt in reversed(self._attempt.recorder.folder.attempts()):
            with suppress(InputError, OSError):
                record = records_of(attempt)[0]
                written = (path for step, path in record.checkpoints.items() if step in record.written_checkpoints)
                if any(os.path.samefile(path, checkpoint) for path in written):
                    return record
        return None


def _optimizer_settings(trainer: Trainer) -> list[dict[str, object]]:
    """Return the plain settings of each group of weights, by their names in `TrainingArguments`."""
    found: list[dict[str, object]] = []
    for group in getattr(trainer.optimizer, "param_groups", ()):
        values = dict(zip(("adam_beta1", "adam_beta2"), group.get("betas") or ()))
        values |= {"learning_rate": group.get("initial_lr"), "adam_epsilon": group.get("eps")}
        values |= {"weight_decay": group.get("weight_decay")}
        found.append({name: value for name, value in values.items() if isinstance(value, int | float)})
    return found


def _changes(before: Drawing, now: Drawing) -> list[str]:
    changed = ((name, old, new) for name, old, new in zip(Drawing._fields, before, now) if old != new)
    return [f"{_SETTING_NAMES.get(name, name)} has gone from {old} to {new}" for name, old, new in changed]


def _same_rows_per_step(before: Drawing, now: Drawing) -> Fix:
    """Return settings that give a step its earlier rows, with a batch that is no larger than the present one."""
    rows, rest = divmod(before.rows_per_step, now.devices)
    if rest:
        return Words(f"resume on {before.devices} devices, or on a number that divides {before.rows_per_step}")
    size = next(size for size in range(now.per_device_train_batch_size, 0, -1) if rows % size == 0)
    return Setting("per_device_train_batch_size", size, also=Setting("gradient_accumulation_steps", rows // size))
