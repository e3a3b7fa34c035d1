"""The Triton kernels, for sm_80 and later."""
