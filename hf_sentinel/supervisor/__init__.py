"""Running a command from outside: restarts, repeats and hangs.

`restarts.py` starts the command, diagnoses it and starts it again. Its plan reaches the ranks through a folder
(`job.py`), or in short through the environment where a machine lacks that folder. A plan is only a proposal, and the
ranks settle on one start in `agreement.py`. Where each machine has a supervisor, `peers.py` lets one of them report.
"""
