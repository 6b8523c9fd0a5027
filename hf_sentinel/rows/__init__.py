"""The way from a trainer's row numbers back to the user's rows and the lines of their files.

A `RowMap` gives the numbers. Lines are found by content alone, so no framework's own steps are followed, and nothing is
searched until there is a row to name. `lines.py` turns a row into a `Clue`, `search.py` looks for one of its phrases in
the files that `files.py` knows, and `clues.py` decides whether a file's row matches.
"""
