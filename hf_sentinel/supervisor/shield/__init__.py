"""Keeping a start that is thrown away from changing the user's files.

Linux holds each call that could change a file (`seccomp.py`), `ownership.py` says whose the file is, and `in_kernel.py`
answers the call. Elsewhere `in_python.py` refuses from inside each Python process.
"""
