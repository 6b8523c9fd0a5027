"""LLaMA-Factory: `llamafactory-cli train x.yaml key=value`, or flags alone."""

from collections.abc import Sequence
from typing import ClassVar

from hf_sentinel.frameworks.base import CONFIG_SUFFIXES, Framework, Keys, Launch, in_yaml
from hf_sentinel.messages import shell_line


class LlamaFactory(Framework):
    title, package, drivers, model_key = "LLaMA-Factory", "llamafactory", ("train",), "model_name_or_path"
    usual_length = 2048
    keys: ClassVar = {
        "data.length": "cutoff_len",
        "data.separate_documents": "neat_packing",
        "model.resize": "resize_vocab",
        "model.attention": lambda name: {"flash_attn": {"eager": "disabled"}.get(name, name)},
        "model.float32": lambda _: {"pure_bf16": False},
        "adapter.modules_to_save": lambda names: {"additional_target": ",".join(names)},
        "gradient_checkpointing_kwargs": lambda given: {"use_reentrant_gc": given["use_reentrant"]},
        "remove_unused_columns": None,
    }
    refused_beside: ClassVar = {"resize_vocab": "quantization_bit"}

    def config_file(self, words: Sequence[str]) -> str | None:
        return words[0] if words and words[0].endswith(CONFIG_SUFFIXES) else None

    def given_keys(self, words: Sequence[str], in_config: Keys) -> dict[str, str]:
        if not self.config_file(words):
            return super().given_keys(words, in_config)
        return {key: value for key, _, value in (word.partition("=") for word in words[1:])}

    def flag(self, key: str, value: object, launch: Launch) -> str:
        return shell_line([f"{key}={in_yaml(value)}"]) if launch.config else super().flag(key, value, launch)
