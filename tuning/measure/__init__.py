"""Compiles, checks and times programs in a worker process."""
