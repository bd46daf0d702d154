"""Where nbmem keeps state on disk."""

from __future__ import annotations

import os
from pathlib import Path


def state_folder() -> Path:
    """`NBMEM_HOME`, or the platform's per-user state folder. It may not exist yet."""
    if chosen := os.environ.get("NBMEM_HOME"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_state_path("nbmem", appauthor=False)
