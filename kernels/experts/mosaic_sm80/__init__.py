"""The Mosaic GPU kernels, for sm_80 and later."""
