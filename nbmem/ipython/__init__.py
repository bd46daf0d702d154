"""The IPython front: magics, cell hooks and outputs."""
