"""Finds the cause of a crash or a spike by replaying its step, and writes the verdict.

`first_crash.py` picks the rank that failed first, and after a hang `waiting.py` does. If the device is alive,
`in_place.py` replays the step on the live model. Whatever that does not settle goes to `post_mortem.py`, which replays
the record in a worker. A run that only obeyed SIGTERM is not replayed, and `interruptions.py` answers for it.

Both replays use `prover.py`. It first tests the causes that lie in no row (`causes.py`), and whether an earlier update
broke the weights (`stream.py`). Then it calls `blame`, `culprits.py` narrows a row to a column and a position, and
`explainer.py` writes the verdict. `spikes/prover.py` calls the same `blame`, and asks whether the step is high again.
"""
