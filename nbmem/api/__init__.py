"""The functions and classes that `nbmem` exports."""
