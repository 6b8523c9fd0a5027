"""A rehearsal from inside the user's command: the run's worst moments first, through the trainer's own loop.

`supervisor/rehearsal.py` starts the command with a stand-in for its output folder. `run.py` then chooses which batches
the loader yields, and when the trainer evaluates and saves.
"""
