"""What is installed with the library: its version, its manual and its extras."""

import importlib.util
from pathlib import Path

LIBRARY = Path(__file__).parent
DISTRIBUTION = "cookiecutter-devicesafe"


def version() -> str:
    """It comes from git, and ends in the commit."""
    import importlib.metadata  # here, since it takes longer than the rest of `--help`

    try:
        return importlib.metadata.version(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def manual() -> Path:
    """The manual's first page. A wheel has it beside the template, and a clone beside src/."""
    installed = LIBRARY.with_name("cookiecutter_devicesafe") / "docs" / "README.md"
    return installed if installed.exists() else LIBRARY.parents[1] / "docs" / "README.md"


def require_extra(extra: str, *modules: str) -> None:
    """Raises with the install command if one of the extra's modules is missing."""
    for name in modules:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"{name} is missing. It comes with the extra `{extra}` of {DISTRIBUTION}. In a "
                f'clone of that, run: pip install ".[{extra}]"',
                name=name,
            )
