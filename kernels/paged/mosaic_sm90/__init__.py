"""The Mosaic GPU kernels for Hopper."""
