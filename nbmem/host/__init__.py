"""This process, this machine and their limits."""
