"""Each page of the manual works as written, from top to bottom, in a new project."""

import csv
import re
from pathlib import Path

import pytest
from PIL import Image

from pages import blocks, follow
from rendering import MANUAL, SLUGS, project
from running import checkpoint, logged, run, summary

pytestmark = pytest.mark.exhaustive

# Any other page with code, including a new one, is followed by `test_a_page_runs_without_error`.
TESTED_BY_NAME = {
    "daily-loop.md",
    "first-run.md",
    "several-gpus.md",
    "your-own-task.md",
    "device-safe-modules.md",  # only quotes the source: see test_docs.py
    "notebooks.md",  # see test_recipe_pages.py
    "updating.md",  # see test_updating.py
}
OTHER_PAGES = [
    page.name
    for page in sorted(MANUAL.glob("*.md"))
    if page.name not in TESTED_BY_NAME
    if any(block.language in ("bash", "python", "console") for block in blocks(page))
]


@pytest.mark.parametrize("page", OTHER_PAGES)
def test_a_page_runs_without_error(enter_project, page):
    env = enter_project()
    assert "Traceback" not in follow(MANUAL / page, env).stderr


@pytest.mark.parametrize("task", SLUGS)
def test_a_first_run(enter_project, task):
    env = enter_project(task)
    page = (MANUAL / "first-run.md").read_text("utf-8")
    folder = {"segment": "images", "pairs": "inputs"}.get(task, "")  # as the page says
    page = page.replace("samples/val --out", f"samples/val/{folder} --out")
    Path("page.md").write_text(page, "utf-8")
    assert "0 errors" in follow("page.md", env).stdout
    for name in ("summary.json", "pictures", "metrics.csv"):
        assert Path("runs/default", name).exists()
    assert summary("runs/default+lr=0.001")["steps"] == 2
    assert list(Path("predictions").rglob("*.png"))


def test_the_daily_loop(enter_project):
    env = enter_project()
    follow(MANUAL / "daily-loop.md", env)
    assert Path("runs/default/earlier-1/summary.json").exists()
    assert Path("runs/default+lr=0.001/summary.json").exists()
    assert len(list(Path("runs/default").glob("model.width=*/summary.json"))) == 4


def test_launching_on_several_devices(enter_project):
    env = enter_project()
    follow(MANUAL / "several-gpus.md", env)
    devices = {folder.name: summary(folder)["devices"] for folder in Path("runs").iterdir()}
    assert devices == {"spawned": 2, "torchrun": 2, "rehearsal": 4}


def write_pets(photographs):
    """Strips of two photographs stand in for the two classes."""
    for label, name in (("cat", "chelsea.jpg"), ("dog", "rocket.jpg")):
        for strip in range(6):
            folder = Path("pets", "val" if strip in (1, 4) else "train", label)
            folder.mkdir(parents=True, exist_ok=True)
            with Image.open(photographs / name) as image:
                image.crop((40 * strip, 0, 40 * strip + 40, 160)).save(folder / f"{strip}.png")


@pytest.mark.parametrize("task", ["denoise", "segment"])
def test_adding_a_dataset_a_metric_and_a_second_optimizer(enter_project, task):
    env = enter_project(task)
    write_pets(project("denoise") / "samples/val")
    printed = follow(MANUAL / "your-own-task.md", env)
    assert "warning: " not in printed.stderr

    assert re.search(r"^samples 4, loss \S+, accuracy 1$", printed.stdout, re.M)
    with open("predictions/predictions.csv", newline="") as file:
        labels = {row["file"]: row["label"] for row in csv.DictReader(file)}
    assert labels == {f"{pet}/{strip}.png": pet for pet in ("cat", "dog") for strip in (1, 4)}

    assert 0.5 < summary("runs/confident")["val"]["confidence"] <= 1
    assert checkpoint("runs/confident")["monitor_mode"] == "max"

    last_row = logged("runs/two_phases")[-1]
    assert (float(last_row["lr/head"]), float(last_row["lr"])) == pytest.approx((0.1, 0.01))
    assert summary("runs/two_phases")["val"]["accuracy"] == 1

    run(["python", "-m", "ruff", "check"], env=env)  # the project's `make test` still passes these
    run(["python", "-m", "mypy"], env=env, timeout=900)
