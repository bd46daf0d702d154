"""Measures each budget in real kernels: `python scripts/dev.py bench [NAME ...]`."""
