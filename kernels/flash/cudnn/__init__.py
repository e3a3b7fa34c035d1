"""Attention on cuDNN, through `jax.nn.dot_product_attention`."""
