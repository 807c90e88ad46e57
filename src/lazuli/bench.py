"""`python -m lazuli.bench`: races Lazuli against eager PyTorch and its peers."""

import sys

from _lazuli.bench.driver import main

if __name__ == "__main__":
    sys.exit(main())
