"""The part of the probe that runs in the kernel."""
