"""The engine that tries rows again, to find which of them fail and which change makes them pass.

It knows nothing of models or datasets. A `Trial` is some rows and at most one `Change`. A `Runner` runs it, and returns
a `Result` with its failure, loss and gradient norm. An `Incident` holds the rows that went wrong, sound rows to compare
them with, and a test of whether a result shows the same fault. `blame` bisects its rows and confirms the guilty ones.
An `Experiment` is a change and what it proves if it cures the failing batch, and `first_cure` tries them in turn.
"""
