"""Times workloads beside their peers."""
