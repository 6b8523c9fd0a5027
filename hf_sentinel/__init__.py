"""Find the row that crashes a Hugging Face Trainer run."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Resolved on first use: importing the callback imports torch and transformers, which takes seconds.
_HOMES = {
    "Sentinel": "integrations.callback",
    "SentinelError": "report",
    "Report": "report",
    "InputError": "messages",
    "preflight": "api",
    "diagnose": "api",
    "watch": "integrations.loop",
    "PreflightMeasurement": "integrations.measurement",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
