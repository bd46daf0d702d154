"""The magics. Their docstrings are their help."""
