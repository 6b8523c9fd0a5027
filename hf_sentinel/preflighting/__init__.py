"""Checking whole datasets, and the run's first batches, before step 1.

The folder is not called `preflight`, because `hf_sentinel.preflight` is a function.
"""
