"""Accelerator memory, read without starting any accelerator."""
