"""The project's command line, with data workers spawned and not forked, as on macOS and Windows."""

import multiprocessing
import sys

from {{ cookiecutter.project_slug }} import __main__ as cli

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.exit(cli.main())
