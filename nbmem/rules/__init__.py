"""Pure functions from evidence to findings, one file a rule."""
