"""Applying the rules: to whole datasets before a run, and to each batch during it."""
