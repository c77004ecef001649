"""The command line. `--help` lists the commands."""

import sys

from . import project

main = project.main

if __name__ == "__main__":
    sys.exit(main())
