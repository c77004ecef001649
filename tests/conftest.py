"""Renders one project for each task, so that tests import and run exactly what users get."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from cookiecutter.main import cookiecutter

TEMPLATE = Path(__file__).parents[1]
SLUGS = {"denoise": "demo", "frames": "demo_frames", "segment": "demo_segment"}


def pytest_configure(config):
    folder = Path(tempfile.mkdtemp(prefix="rendered-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    for task, slug in SLUGS.items():
        answers = {"project_slug": slug, "task": task}
        cookiecutter(
            str(TEMPLATE),
            no_input=True,
            extra_context=answers,
            output_dir=str(folder),
            default_config=True,
        )
    sources = [str(folder / slug / "src") for slug in SLUGS.values()]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join(sources)
