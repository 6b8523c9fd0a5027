"""Where Sentinel meets a framework: the Trainer callback, plain loops, and evaluate. All patching lives here."""
