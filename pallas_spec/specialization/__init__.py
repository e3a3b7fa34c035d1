"""`specialize`: which shapes, strides and constants make a new compiled variant."""
