"""Checking, measuring and tuning DataLoaders."""
