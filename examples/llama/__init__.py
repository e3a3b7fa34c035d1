"""Llama in Flax NNX. Run it with `python -m examples.llama`."""
