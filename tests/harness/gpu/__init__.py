"""The parts of `gpu_checks.py`: its ledger, its stages, and what runs in their processes."""
