"""The runners that answer trials: before step 1, on the live model, and from the record.

`first_batch.py` and `metrics.py` run the first batches on the hollow model, and `compute_metrics`, for the experiments
of the rules. `live/` runs the model that has just failed, for crashes, non-finite steps, lack of memory and skipping.
`recorded/` runs recorded batches in a worker, for device asserts, signals, spikes and whatever needs earlier weights.

Other runners lie beside their users. `replay/fork_runner.py` reads and collates in a throwaway, `rules/pipeline.py`
collates the first rows with another marker, length, collator or column, and `supervisor/fitting.py` runs the user's
whole command.
"""
