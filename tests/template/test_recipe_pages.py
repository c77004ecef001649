"""Each page in docs/recipes/ works as written, in a new project. `make test-recipes` runs them."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from rendering import REPO, render
from running import ON_CPU, checkpoint, logged, python, run, summary

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Writes a page's files into a new project, and returns a function that runs its commands."""

    def write_files(page, task="denoise", packages=()):
        for package in packages:
            pytest.importorskip(package, reason=f"needs {package}: run `make test-recipes`")
        text = (REPO / "docs/recipes" / page).read_text()
        monkeypatch.chdir(render(tmp_path, task=task))
        monkeypatch.setenv("PYTHONPATH", "src")
        for name, code in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", text, re.M | re.S):
            Path(name).write_text(code)
            assert len(code.splitlines()) < 40
        run(python("check", package="ruff"))
        run(python("format", "--check", package="ruff"))
        (commands,) = re.findall(r"^```bash\n(.*?)^```", text, re.M | re.S)
        script = commands.replace("python", sys.executable)
        return lambda: run(["bash", "-ec", script], timeout=1500)

    return write_files


def assert_two_ranks_score_the_same(name):
    last = f"runs/{name}/checkpoints/last.ckpt"
    command = python(
        "evaluate", last, "--json", ON_CPU, "trainer.devices=2", package="my_experiment"
    )
    assert json.loads(run(command).stdout) == pytest.approx(
        summary(f"runs/{name}")["val"], rel=1e-3
    )


def test_the_gan(follow):
    run_commands = follow("gan.md", task="frames")
    config = Path("configs/default.yaml")
    config.write_text(config.read_text().replace("max_steps: 400", "max_steps: 150"))
    assert "warning" not in run_commands().stderr
    result = summary("runs/gan")
    assert result["val"]["psnr"] > result["baseline"]["psnr"] - 0.5
    assert float(logged("runs/gan")[-1]["train/critic/loss"]) > 0
    assert summary("runs/rehearsal")["strategy"] == "ddp"


def test_the_timm_classifier(follow):
    run_commands = follow("timm.md", packages=["timm"])
    for label, photograph in (("cat", "chelsea"), ("rocket", "rocket")):
        for number in range(20):
            folder = Path("pets", "train" if number % 5 else "val", label)
            folder.mkdir(parents=True, exist_ok=True)
            with Image.open(f"samples/val/{photograph}.jpg") as image:
                image.crop((8 * number, 0, 8 * number + 200, 200)).save(folder / f"{number}.jpg")
    assert "warning: " not in run_commands().stderr
    assert summary("runs/pets")["val"]["accuracy"] == 1
    assert_two_ranks_score_the_same("pets")
    with open("labels.csv", newline="") as file:
        assert [row["file"].startswith(row["label"]) for row in csv.DictReader(file)] == [True] * 8


def test_optuna(follow):
    run_commands = follow("optuna.md", packages=["optuna"])
    config = Path("configs/default.yaml")
    config.write_text(re.sub(r"crop: \d+", "crop: 16", config.read_text()))
    printed = run_commands().stdout
    best = min(Path("runs/optuna").iterdir(), key=lambda folder: summary(folder)["val"]["loss"])
    settings = checkpoint(best)["config"]
    assert str({"lr": settings["optimizer"]["lr"], "width": settings["model"]["width"]}) in printed
    assert printed.splitlines()[-4].startswith(f"{best} ")


def test_the_language_model(follow):
    run_commands = follow("language-model.md", packages=["transformers"])
    lines = [f"Step {n} is saved{' again' * (n % 4)}, so the run continues." for n in range(33)]
    Path("text").mkdir()
    Path("text/train.txt").write_text("\n".join(["Saved", *lines[:26]]))
    Path("text/val.txt").write_text("\n".join(lines[26:]))
    assert "warning: " not in run_commands().stderr
    assert summary("runs/language")["val"]["loss"] < 2.5  # about 6 before tuning
    assert_two_ranks_score_the_same("language")


def write_boxes(folder, count):
    """Pictures of several sizes, with up to two copies of a cat pasted on a rocket."""
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        with Image.open("samples/val/rocket.jpg") as rocket:
            picture = rocket.resize((200 + 10 * (number % 4), 160))
        for copy in range((number + 1) % 3):
            x, y = 100 * copy + 7 * number % 30, 13 * number % 80
            with Image.open("samples/val/chelsea.jpg") as cat:
                picture.paste(cat.resize((64, 64)), (x, y))
            box = {"image_id": number, "bbox": [x, y, 64, 64], "category_id": 1}
            annotations.append({"id": len(annotations), **box})
        picture.save(folder / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg"})
    dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    (folder / "annotations.json").write_text(json.dumps(dataset))


def test_the_detector(follow):
    run_commands = follow("detection.md", packages=["torchvision", "pycocotools"])
    write_boxes(Path("boxes/train"), 22)
    write_boxes(Path("boxes/val"), 5)
    assert "warning: " not in run_commands().stderr
    assert summary("runs/detection")["val"]["coco_map_50"] > 0.5
    assert_two_ranks_score_the_same("detection")
