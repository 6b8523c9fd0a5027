"""Importing this imports what most children would, so that the forks of this process need not."""

import gc
import pkgutil
from contextlib import suppress
from importlib import import_module

import hf_sentinel

_MODELS = ["bart", "bert", "gpt2", "llama", "t5", "whisper"]
_LEFT_OUT = ("hf_sentinel.__main__", "hf_sentinel.integrations.measurement")

gc.disable()
for _name in [
    "datasets",
    "pytest",
    "transformers.trainer",
    "transformers.trainer_seq2seq",
    *(f"transformers.models.{model}.modeling_{model}" for model in _MODELS),
    *(module.name for module in pkgutil.walk_packages(hf_sentinel.__path__, "hf_sentinel.")),
]:
    if _name not in _LEFT_OUT:
        with suppress(Exception):  # The child that needs the module reports it.
            import_module(_name)
gc.freeze()  # Otherwise each collection in a fork walks, and so copies, every object of the libraries.
gc.enable()
