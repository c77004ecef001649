"""Runs cookiecutter on the bundled template."""

import sys
from pathlib import Path

from cookiecutter.cli import main as cookiecutter


def main() -> None:
    template = Path(__file__).with_name("template")
    cookiecutter([str(template), *sys.argv[1:]], prog_name="cookiecutter-devicesafe")
