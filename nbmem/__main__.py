"""`python -m nbmem`."""

import sys

from nbmem.cli import main

if __name__ == "__main__":
    sys.exit(main())
