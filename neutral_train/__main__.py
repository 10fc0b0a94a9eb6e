"""`python -m neutral_train` is the `neutral-train` command."""

import sys

from neutral_train.cli import main

if __name__ == "__main__":
    sys.exit(main())
