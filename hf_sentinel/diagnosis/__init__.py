"""After a crash: replay the recorded batches in a fresh process, and prove a verdict."""
