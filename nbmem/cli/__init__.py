"""The `nbmem` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from nbmem.cli.parser import parser
from nbmem.cli.status import CommandError, Exit


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows console or pipe may lack characters that users' names and messages have.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.run(options))
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Without this Python complains again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.OK
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except CommandError as error:
        problem = str(error)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    print(f"nbmem: {problem}", file=sys.stderr)
    return Exit.USAGE
