"""Learning which rows each batch came from, by watching torch's loader and never standing in for a part of it."""
