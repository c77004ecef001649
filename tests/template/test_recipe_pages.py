"""Each recipe in the manual works as written, in a new project. `make test-recipes` runs them."""

import csv
import json
from pathlib import Path

import pytest
from PIL import Image

from pages import blocks, follow
from rendering import MANUAL
from running import ON_CPU, checkpoint, logged, python, run, summary

pytestmark = pytest.mark.exhaustive


def require(*packages):
    for package in packages:
        pytest.importorskip(package, reason=f"needs {package}: run `make test-recipes`")


def follow_recipe(name, env):
    """Also checks that the recipe's files are short, and pass the project's linter."""
    page = MANUAL / "recipes" / name
    assert all(len(block.code.splitlines()) < 40 for block in blocks(page))
    printed = follow(page, env)
    run(python("check", package="ruff"))
    run(python("format", "--check", package="ruff"))
    return printed


def assert_two_ranks_score_the_same(name, env):
    last = f"runs/{name}/checkpoints/last.ckpt"
    evaluate = python(
        "evaluate", last, "--json", ON_CPU, "trainer.devices=2", package="my_experiment"
    )
    scores = json.loads(run(evaluate, env=env).stdout)
    assert scores == pytest.approx(summary(f"runs/{name}")["val"], rel=1e-3)


@pytest.mark.parametrize("task", ["frames", "denoise"])
def test_the_gan(enter_project, task):
    env = enter_project(task, steps=150, crop=None)
    assert "warning" not in follow_recipe("gan.md", env).stderr
    result = summary("runs/gan")
    assert result["val"]["psnr"] > result["baseline"]["psnr"] - 0.5
    assert float(logged("runs/gan")[-1]["train/critic/loss"]) > 0
    assert summary("runs/rehearsal")["strategy"] == "ddp"


def test_the_timm_classifier(enter_project):
    require("timm")
    env = enter_project()
    for label, photograph in (("cat", "chelsea"), ("rocket", "rocket")):
        for number in range(20):
            folder = Path("pets", "train" if number % 5 else "val", label)
            folder.mkdir(parents=True, exist_ok=True)
            with Image.open(f"samples/val/{photograph}.jpg") as image:
                image.crop((8 * number, 0, 8 * number + 200, 200)).save(folder / f"{number}.jpg")
    assert "warning: " not in follow_recipe("timm.md", env).stderr
    assert summary("runs/pets")["val"]["accuracy"] == 1
    assert_two_ranks_score_the_same("pets", env)
    with open("labels.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 8
    assert [row["label"] for row in rows] == [Path(row["file"]).parent.name for row in rows]


def test_optuna(enter_project):
    require("optuna")
    env = enter_project()
    printed = follow_recipe("optuna.md", env).stdout
    best = min(Path("runs/optuna").iterdir(), key=lambda folder: summary(folder)["val"]["loss"])
    settings = checkpoint(best)["config"]
    assert str({"lr": settings["optimizer"]["lr"], "width": settings["model"]["width"]}) in printed
    table_rows = printed.splitlines()[-4:]
    assert table_rows[0].startswith(f"{best} ")


def test_the_language_model(enter_project):
    require("transformers")
    env = enter_project()
    lines = [f"Step {n} is saved{' again' * (n % 4)}, so the run continues." for n in range(33)]
    Path("text").mkdir()
    Path("text/train.txt").write_text("\n".join(["Saved", *lines[:26]]))
    Path("text/val.txt").write_text("\n".join(lines[26:]))
    assert "warning: " not in follow_recipe("language-model.md", env).stderr
    assert summary("runs/language")["val"]["loss"] < 2.5  # about 6 before tuning
    assert_two_ranks_score_the_same("language", env)


def write_boxes(folder, count):
    """Images of several sizes, with up to two copies of a cat pasted on a rocket."""
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        with Image.open("samples/val/rocket.jpg") as rocket:
            image = rocket.resize((200 + 10 * (number % 4), 160))
        for copy in range((number + 1) % 3):
            x, y = 100 * copy + 7 * number % 30, 13 * number % 80
            with Image.open("samples/val/chelsea.jpg") as cat:
                image.paste(cat.resize((64, 64)), (x, y))
            box = {"image_id": number, "bbox": [x, y, 64, 64], "category_id": 1}
            annotations.append({"id": len(annotations), **box})
        image.save(folder / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg"})
    dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    (folder / "annotations.json").write_text(json.dumps(dataset))


def test_the_detector(enter_project):
    require("torchvision", "pycocotools")
    env = enter_project()
    write_boxes(Path("boxes/train"), 22)
    write_boxes(Path("boxes/val"), 5)
    assert "warning: " not in follow_recipe("detection.md", env).stderr
    assert summary("runs/detection")["val"]["coco_map_50"] > 0.5
    assert_two_ranks_score_the_same("detection", env)
