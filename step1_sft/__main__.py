"""`python -m step1_sft`. The recipes run this file by its path, with nothing installed."""

import sys
from pathlib import Path

if not __package__:
    # Python put this file's folder on the module path, where the package's folder belongs.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if entry != str(here))]

from step1_sft.command import main

if __name__ == "__main__":
    main()
