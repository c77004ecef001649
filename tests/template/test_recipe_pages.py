"""Each recipe in the manual works as written, in a new project. `make test-recipes` runs them."""

import csv
import json
import os
import re
from pathlib import Path

import pytest
from PIL import Image

import mine
from pages import blocks, code, follow
from rendering import MANUAL
from running import ON_CPU, assert_same_weights, checkpoint, fault, logged, python, run, summary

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


def test_the_perceptual_loss(enter_project):
    require("timm")
    env = enter_project("pairs", steps=40)
    assert "warning: " not in follow_recipe("perceptual-loss.md", env).stderr
    rows = logged("runs/perceptual")
    assert 0 < float(rows[-1]["train/perceptual"]) < 1
    saved = checkpoint("runs/perceptual")
    assert all(name.startswith("loss.") for name in saved["frozen"])
    counts = [value for name, value in saved["state_dict"].items() if "num_batches" in name]
    assert len(set(map(int, counts))) == 1  # the features' BatchNorm has not trained
    assert_two_ranks_score_the_same("perceptual", env)


def test_lora(enter_project):
    require("peft", "datasets")
    env = enter_project()
    lines = [json.dumps({"text": f"Step {n} is saved, so the run continues."}) for n in range(230)]
    Path("text").mkdir()
    Path("text/train.jsonl").write_text("\n".join(lines[:200]))
    Path("text/val.jsonl").write_text("\n".join(lines[200:]))
    printed = follow_recipe("lora.md", env)
    assert "warning: " not in printed.stderr
    assert printed.stdout.count("generated: 'Step 3 is") == 2
    assert summary("runs/lora")["val"]["loss"] < 1.5

    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    size = Path("runs/lora/checkpoints/last.ckpt").stat().st_size
    assert size < 0.05 * 4 * base.num_parameters()
    adapter = pytest.importorskip("peft").PeftModel.from_pretrained(base, "adapter").state_dict()
    for name, weight in checkpoint("runs/lora", "best")["state_dict"].items():
        assert adapter[name.removeprefix("model.")].equal(weight)

    train = ["train", "--config=configs/lora.yaml", ON_CPU, "run_dir=runs/sharded"]
    train = python(*train, "trainer.strategy=fsdp", "trainer.devices=2", package="my_experiment")
    env["PYTHONPATH"] += f":{Path(mine.__file__).parent}"
    run([*train, fault("SIGTERM", 4)], status=143, env=env)
    sharded = run(train, env=env)
    assert "warning: " not in sharded.stderr  # such as that the stream is read again
    assert re.findall("generated.*", sharded.stdout) == re.findall("generated.*", printed.stdout)
    assert_same_weights("runs/sharded", "runs/lora", within=1e-3)


def test_the_notebook(enter_project, monkeypatch):
    require("nbclient", "ipykernel")
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    enter_project()
    monkeypatch.setenv("PYTHONPATH", f"src:{os.environ['PYTHONPATH']}")
    cells = code(MANUAL / "notebooks.md", "python")
    cells.append(cells[-1].replace("blur.Blur", "__main__.Blur"))
    notebook = new_notebook(cells=list(map(new_code_cell, cells)))
    NotebookClient(notebook, allow_errors=True).execute()
    one, _, two, refused = (cell.outputs for cell in notebook.cells)
    assert float(one[-1].text.split()[-1]) == summary("runs/default")["val"]["psnr"]
    assert two[-1].text.split()[-1] == "2"
    assert "defined in a notebook" in refused[-1].evalue
