"""Axolotl: `axolotl train x.yaml --key value`. Its config has names of its own, and ignores any other."""

from collections.abc import Sequence
from typing import ClassVar

from hf_sentinel.frameworks.base import CONFIG_SUFFIXES, Framework, Keys, Launch, in_yaml
from hf_sentinel.messages import shell_line

_SAME = (
    "learning_rate", "max_grad_norm", "max_steps", "seed", "bf16", "fp16", "gradient_checkpointing",
    "gradient_checkpointing_kwargs", "resume_from_checkpoint", "save_only_model", "save_total_limit",
    "dataloader_drop_last", "dataloader_num_workers", "remove_unused_columns", "ddp_find_unused_parameters",
    "metric_for_best_model", "greater_is_better", "accelerator_config", "torch_compile", "save_strategy",
)  # fmt: skip


class Axolotl(Framework):
    title, package, drivers, model_key = "Axolotl", "axolotl", ("train.py", "evaluate.py"), "base_model"
    takes_training_arguments, usual_length = False, 512
    keys: ClassVar = {
        **{name: name for name in _SAME},
        "data.length": "sequence_len",
        "model.attention": "attn_implementation",
        "model.float32": lambda _: {"bf16": False, "fp16": False, "bfloat16": None, "float16": None},
        "adapter.modules_to_save": "lora_modules_to_save",
        "per_device_train_batch_size": "micro_batch_size",
        "per_device_eval_batch_size": "eval_batch_size",
        "num_train_epochs": "num_epochs",
        "gradient_accumulation_steps": lambda steps: {"gradient_accumulation_steps": steps, "batch_size": None},
    }

    def config_file(self, words: Sequence[str]) -> str | None:
        loose = (word for before, word in zip(["", *words], words) if before != "--sweep" and word[:1] != "-")
        return next((word for word in loose if word.endswith(CONFIG_SUFFIXES[:2])), None)

    def given_keys(self, words: Sequence[str], in_config: Keys) -> dict[str, str]:
        return {key.removeprefix("no_"): value for key, value in super().given_keys(words, in_config).items()}

    def flag(self, key: str, value: object, launch: Launch) -> str:
        name = key.replace("_", "-")
        if isinstance(value, bool) and key not in ("bf16", "gradient_checkpointing"):  # These two take a value.
            return f"--{name}" if value else f"--no-{name}"
        return shell_line([f"--{name}", value if isinstance(value, str) else in_yaml(value)])
