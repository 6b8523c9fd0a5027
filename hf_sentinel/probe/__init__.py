"""Runs the user's model, collator and loss without touching the user's process or objects.

A child has no GPU as a rule, so fused, quantized and sharded layers are packed as stock ones, and the capsule lists
each such difference. The patches that `monkeypatches.py` finds count as the user's own code, and travel in the capsule
to a replay.
"""
