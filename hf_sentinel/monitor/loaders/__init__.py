"""Learning which rows each batch came from, by watching torch's loader and never standing in for a part of it.

`iterators.py` hooks the iterator that a DataLoader makes, and `fetching.py` fills in a `BatchNote` while torch's own
fetcher works. A worker's notes come back beside their batches (`workers.py`), and `tap.py` holds each note until its
batch enters a step. A batch whose note cannot be found has no row numbers.
"""
