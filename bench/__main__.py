"""`python -m fusednorm.bench`, and `python bench` in a checkout."""

import pathlib
import sys

if __name__ == "__main__":
    if not __package__:  # Run as a folder: import this checkout, and keep our modules from shadowing others.
        sys.path[0] = str(pathlib.Path(__file__).resolve().parent.parent)

    from fusednorm.bench.cli import main

    sys.exit(main())
