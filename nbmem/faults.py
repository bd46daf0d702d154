"""The boundary that keeps nbmem's own faults away from the user's cell."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

_log = logging.getLogger("nbmem")
_log.addHandler(logging.NullHandler())
_said: set[str] = set()


@contextlib.contextmanager
def shield(what: str) -> Iterator[None]:
    """Turn a failure of `what` ("the tensor count") into one line, once.

    With NBMEM_STRICT=1, as in the tests, it is raised instead. Interrupts always pass.
    """
    try:
        yield
    except Exception as error:
        if os.environ.get("NBMEM_STRICT") == "1":
            raise
        _log.debug("%s failed", what, exc_info=True)
        if what not in _said:
            _said.add(what)
            with contextlib.suppress(Exception):
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                print(f"nbmem: skipped {what} ({reason})", file=sys.stderr)
