"""The run folder: everything that a diagnosis needs, on disk before each step starts."""
