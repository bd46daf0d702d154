"""How a command ends."""

from __future__ import annotations

import enum


class Exit(enum.IntEnum):
    OK = 0
    GATE = 1  # --fail-on or --max-peak
    USAGE = 2
    NOTEBOOK_FAILED = 3
    INTERRUPTED = 130


class CommandError(Exception):
    """The command cannot do what was asked. Its text is one line for the user."""
