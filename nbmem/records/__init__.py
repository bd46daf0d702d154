"""Frozen numbers and strings: all that passes between collectors, rules and renderers."""
