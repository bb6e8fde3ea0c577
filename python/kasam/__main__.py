"""`python -m kasam`, the same as the `kasam` command."""

import sys

from kasam.cli import main

if __name__ == "__main__":
    sys.exit(main())
