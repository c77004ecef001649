"""Refuse answers that would give a broken project, before any file is written."""

import json
import keyword
import re
import sys
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | tojson }}""")
LIBRARY_URL = json.loads(r""" {{ cookiecutter | library_url | tojson }} """)

# A package of one of these names would hide something that the project or its tools import.
TAKEN = """
    absl aiohttp attr attrs configs devicesafe filelock fsspec functorch google grpc hatchling
    jinja2 lightning lightning_fabric lightning_utilities markdown markupsafe mpmath mypy networkx
    numpy nvidia omegaconf packaging pandas pil pillow pip pluggy protobuf pygments pytest
    pytorch_lightning pyyaml rich ruff runs samples scipy scripts setuptools src sympy tensorboard
    test tests torch torchgen torchmetrics torchrun torchvision tqdm triton typing_extensions
    werkzeug yaml conftest python xdist exported onnx onnxruntime onnxscript safetensors
    av imagecodecs pillow_heif tifffile cookiecutter cookiecutter_devicesafe arrow binaryornot
    certifi chardet click dateutil idna requests six slugify urllib3
"""


def objection(slug: str) -> str | None:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_]*[A-Za-z0-9])?", slug):
        return (
            "is not a package name: use ASCII letters, digits and inner underscores, "
            "and start with a letter"
        )
    if len(slug) > 48:
        return "is longer than 48 characters: choose a shorter one"
    if keyword.iskeyword(slug):
        return "is a Python keyword: choose another"
    if slug.lower() in {name.lower() for name in sys.stdlib_module_names}:
        return "is the name of a standard module: choose another"
    if slug.lower() in TAKEN.split():
        return "is the name of a dependency or a folder of the project: choose another"
    return None


if __name__ == "__main__":
    slug = ANSWERS["project_slug"]
    if reason := objection(slug):
        sys.exit(f"error: project_slug {slug!r} {reason}.")
    if re.search(r"[\x00-\x08\x0e-\x1b\x7f]", ANSWERS["project_name"]):
        sys.exit("error: project_name holds a control character.")
    if not re.fullmatch(r"[a-z+]+://[^\s\"\\]+", LIBRARY_URL):
        sys.exit(
            "error: a project installs its library from where this template came from, and that is "
            "gone or not known. Add its URL to the command: _library_url=git+https://HOST/"
            "cookiecutter-devicesafe@COMMIT, or _library_url=file:///PATH/TO/THE.whl"
        )
    # Hooks run inside the target, and cookiecutter's -f would overwrite the user's edits.
    if any(Path.cwd().iterdir()):
        sys.exit(f"error: {Path.cwd()} is not empty: choose another project_slug or folder.")
