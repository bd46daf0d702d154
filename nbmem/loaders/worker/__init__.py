"""The part of the probe that runs inside a DataLoader worker."""
