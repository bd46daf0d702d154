"""Batches that the model or the loss rejects."""
