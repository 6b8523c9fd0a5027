"""Running a command from outside: restarts, repeats and hangs."""
