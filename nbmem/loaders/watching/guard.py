"""`shield`, for code in which torch's SIGCHLD handler may raise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nbmem.faults import shield
from nbmem.records.finding import LoaderError


def is_death_notice(error: BaseException) -> bool:
    """Whether this is torch's error for a worker that has died."""
    text = error.args[0] if type(error) is RuntimeError and error.args else None
    return type(text) is str and text.startswith("DataLoader worker (pid")


@contextlib.contextmanager
def guard() -> Iterator[None]:
    """A worker's death and a LoaderError are the user's news, and no fault of the probe's."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if is_death_notice(error) or isinstance(error, LoaderError):
            raise
        with shield("a loader's measurement"):
            raise
