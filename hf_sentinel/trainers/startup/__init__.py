"""A supervised command has this folder on its `PYTHONPATH`, so it holds nothing but the start-up file."""
