"""The Mosaic GPU kernel for products with quantized weights, on Hopper."""
