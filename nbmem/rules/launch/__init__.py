"""Workers that cannot start."""
