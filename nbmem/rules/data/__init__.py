"""Samples that are wrong or cannot be delivered."""
