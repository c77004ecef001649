"""Generates the three projects and prints the table: `python -m benchmarks [SUITE ...]`."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

from .projects import REPO, SLUGS
from .timing import python

HEADLINE = ["crops", "training", "step", "ddp", "predict"]
SUITES = [*HEADLINE, "streams", "overheads", "batchnorm", "losses", "simulator", "detectors"]
SUITES += ["real_size", "compare", "gpu"]


def main(names: list[str]) -> None:
    suites = [suite for name in names for suite in (HEADLINE if name == "headline" else [name])]
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"There is no suite {unknown.pop()}. Choose from: headline, {', '.join(SUITES)}.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for task, slug in SLUGS.items():
            answers = [f"project_slug={slug}", f"task={task}"]
            python("-m", "cookiecutter", str(REPO), "--no-input", *answers)
        paths = [str(Path(folder, slug, "src")) for slug in SLUGS.values()] + [
            str(REPO),
            f"{REPO}/src",
        ]
        sys.path[:0] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        os.environ["IMAGE_CACHE_DIR"] = str(Path(folder, "cache"))
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.chdir("demo")
        print("| Measure | Against | Result | Target |\n|---|---|---|---|")
        for suite in suites or SUITES:
            for row in importlib.import_module(f"benchmarks.{suite}").run():
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
