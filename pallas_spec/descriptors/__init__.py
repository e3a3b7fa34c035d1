"""Views of arrays, and the descriptors through which kernels read and write them."""
