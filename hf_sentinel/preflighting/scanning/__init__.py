"""Runs the rules over every row of a split.

Stored pieces are checked in threads, and pieces that the user's code makes in throwaways. The command on Linux shares a
large Arrow split between plain forks, since that scan is many short numpy calls, and threads would spend it passing the
GIL. Each rank takes every Nth piece, and the first gets a hash of each row for `preflighting/reviews.py`.
"""
