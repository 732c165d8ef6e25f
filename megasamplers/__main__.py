"""`python -m megasamplers` is the `megasamplers` command."""

import sys

from megasamplers.cli import main

if __name__ == "__main__":
    sys.exit(main())
