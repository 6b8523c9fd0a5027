"""A run from inside: tapping its batches, guarding them and the gradients, and stopping or skipping.

`loaders/` notes which rows each batch came from. `admission.py` has the guard judge the batch, and `trainer_run.py` or
`loop_run.py` records it for its step. `gradients.py` reads the gradients before the update, and averages the step's
numbers over the ranks, so that all judge alike. From these `levels.py` notices a spike, and `outcome/` whether the run
learns. `decisions.py` agrees with the other ranks on stopping or skipping.

After a failure, `endings.py` writes it down and `in_place.py` has the step replayed. Under skipping, `remaking.py` then
makes the step again without its guilty rows.
"""
