"""Loaders that nbmem drives itself: trials, sweeps and scans."""
