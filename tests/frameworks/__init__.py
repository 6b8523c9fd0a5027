"""Real training frameworks under `hf-sentinel run`. Only `make test-frameworks` names these files."""
