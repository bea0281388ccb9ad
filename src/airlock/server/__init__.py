"""A gateway as a process: its routes, signals, log and workers."""
