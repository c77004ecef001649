"""The command that started a run, as provenance.json records it."""

import shlex
import subprocess
import sys
from pathlib import Path

from ...config import Config
from ...config.credentials import censored, conceal_credentials


def command_line(config: Config) -> str:
    """The command line, quoted for this system's shell, and without its credentials."""
    conceal_credentials(config)
    program, *arguments = map(censored, sys.argv or [""])
    as_module = Path(program) == config.package.folder / "__main__.py"
    words = (
        ["python", "-m", config.package.name, *arguments] if as_module else [program, *arguments]
    )
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
