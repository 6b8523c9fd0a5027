"""Keeping a start that is thrown away from changing the user's files."""
