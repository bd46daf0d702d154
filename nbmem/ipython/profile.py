"""Where IPython keeps this user's configuration."""

from __future__ import annotations

from pathlib import Path

from IPython.paths import get_ipython_dir


def startup_folder() -> Path:
    return Path(get_ipython_dir()) / "profile_default" / "startup"
