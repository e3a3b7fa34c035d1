"""`specialize(buckets=...)`: padding, and the analysis of whether it can change a result."""
