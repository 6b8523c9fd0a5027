"""Tiny real models, data and faults, shared by the tests and the benchmarks."""
