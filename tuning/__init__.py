"""The tuner and the benchmark."""
