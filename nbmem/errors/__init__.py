"""Evidence from an exception."""
