"""The two kinds of child process in which the user's code runs outside training.

Each question gets a new throwaway, because reading a row twice may change it. Where the work is copied to a spawned
interpreter, weights, patched library code and whatever does not pickle become a `Missing`, any use of which makes the
work unchecked.
"""
