"""The run folder, `evaluate`, `predict` and `check`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from demo.data.pictures import read_picture
from demo.models import Denoiser
from rendering import SLUGS, own_config, project
from running import ON_CPU, checkpoint, logged, summary

LAST = "run/checkpoints/last.ckpt"


@pytest.fixture
def trained(cli):
    def train(task, *arguments):
        short = ["trainer.max_steps=2", "data.train.crop=16", "data.val.crop=24", "run_dir=run"]
        return cli("train", *own_config(task), *short, *arguments, package=SLUGS[task])

    return train


def noise(name, width=13, height=7):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise((width, height), 50).save(name)


def written(folder="out"):
    return sorted(file.relative_to(folder).as_posix() for file in Path(folder).rglob("*.*"))


def test_the_run_folder(trained):
    logger = "trainer.loggers=[{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: mine}]"
    extra = (
        "trainer.callbacks=[{_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: mine}]"
    )
    closing = trained("denoise", logger, extra).out.splitlines()[-1]
    scores, baseline = summary()["val"], summary()["baseline"]
    assert f"psnr {scores['psnr']:.4g} (baseline {baseline['psnr']:.4g})" in closing
    assert baseline["psnr"] == pytest.approx(20, abs=0.3)
    row = {key: float(value) for key, value in logged()[0].items()}
    assert row["train/loss"] == pytest.approx(row["train/intensity"] + row["train/gradient"])
    assert summary()["samples_per_second"] > 0 < summary()["data_wait_share"] < 1
    assert Image.open("run/pictures/0000002.png").size == (3 * 24, 24)
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert tags["images"] == ["val/input_prediction_target"]
    assert "val/psnr" in tags["scalars"]
    assert (checkpoint()["format_version"], checkpoint()["config"]["batch_size"]) == (1, 16)
    assert "val/psnr" in next(Path("mine").rglob("metrics.csv")).read_text()
    assert torch.load(next(Path("mine").glob("*.ckpt")))["global_step"] == 2


@pytest.mark.parametrize("task", SLUGS)
def test_evaluate_needs_only_the_checkpoint(trained, cli, task):
    trained(task, "--virtual-gpus=2", "trainer.strategy=dp")
    expected = summary()["val"]
    shutil.move(LAST, "alone.ckpt")
    shutil.rmtree("run")
    shutil.rmtree("configs")
    scores = json.loads(cli("evaluate", "alone.ckpt", "--json", ON_CPU, package=SLUGS[task]).out)
    assert scores == pytest.approx(expected, rel=1e-4)
    assert written(".") == ["alone.ckpt"]


@pytest.mark.parametrize("way", [[], ["trainer.devices=2"]])
def test_predict_cleans_each_picture(trained, cli, way):
    trained("denoise")
    sizes = {"a.b.jpg": (1, 1), "sub/a b.PNG": (13, 7), "sub/deep/c.bmp": (40, 33)}
    for name, size in sizes.items():
        noise(f"in/{name}", *size)
    assert "Wrote 3" in cli("predict", LAST, "in", "--out", "out", ON_CPU, *way).out
    assert written() == ["a.b.png", "sub/a b.png", "sub/deep/c.png"]
    model = Denoiser()
    model.load_state_dict(
        {k.removeprefix("model."): v for k, v in checkpoint()["state_dict"].items()}
    )
    for name, output in zip(sizes, written(), strict=True):
        expected = model(read_picture(f"in/{name}")[None])[0].clamp(0, 1)
        torch.testing.assert_close(read_picture(f"out/{output}"), expected, rtol=0, atol=0.6 / 255)


def test_predict_protects_its_inputs(trained, cli):
    trained("denoise")
    noise("in/a.png")
    before = Path("in/a.png").read_bytes()
    Path("link").symlink_to("in")
    for source, out in (("in", "in"), ("in/a.png", "in"), ("in", "link")):
        assert "would be overwritten" in cli("predict", LAST, source, "--out", out, status=2).err
    noise("in/a.jpg")
    error = cli("predict", LAST, "in", "--out", "out", status=2).err
    assert "in/a.jpg and in/a.png would both become out/a.png" in error
    assert "would be overwritten" in cli("predict", LAST, "in/a.jpg", "--out", "in", status=2).err
    noise("truth/a.png")
    assert "truth/a.png" in cli("predict", LAST, "in/a.jpg", "--out", "truth", status=2).err
    for _ in range(2):
        cli("predict", LAST, "in/a.jpg", "--out", "again")
    assert "nowhere" in cli("predict", LAST, "nowhere", "--out", "out", status=2).err
    assert Path("in/a.png").read_bytes() == before
    assert not Path("out").exists()


def test_predict_frames_and_masks(trained, cli):
    trained("frames")
    for name in [*(f"a/f{n}.png" for n in range(7, 13)), *(f"b/f{n}.png" for n in range(4))]:
        noise(f"in/{name}")
    cli("predict", LAST, "in", "--out", "out", package="demo_frames")
    assert written() == ["a/f11.png", "a/f12.png"]
    shutil.rmtree("run")
    trained("segment")
    picture = project("segment") / "samples/val/images/bottom_right.png"
    cli("predict", LAST, picture, "--out", "masks", package="demo_segment")
    mask = np.asarray(Image.open("masks/bottom_right.png"))
    assert mask.shape == (256, 256)
    assert set(np.unique(mask)) <= {0, 1}


def test_a_folder_with_the_users_own_files_is_no_run_folder(cli):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("mine")
    assert "run/metrics.csv would be overwritten" in cli("train", status=2).err
    assert Path("run/metrics.csv").read_text() == "mine"


def test_best_and_the_plateau_follow_the_metrics_direction(cli):
    settings = ["metrics.r2._target_=torchmetrics.R2Score", "checkpoint.monitor=r2"]
    settings += ["scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 0}"]
    cli("train", *settings, "trainer.max_steps=4", "trainer.val_check_interval=1")
    assert checkpoint(name="best")["global_step"] == 4
    assert {row["lr"] for row in logged()} == {"0.05"}
    assert "data.val.count" in cli("evaluate", LAST, "data.train.count=3").err


def test_predict_says_what_another_dataset_lacks(cli):
    cli("train", "trainer.max_steps=1")
    assert "find_inputs" in cli("predict", LAST, ".", "--out", "out", status=2).err


def test_check_names_the_line_in_the_users_model(cli):
    Path("stray.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        print('noise')\n"
        "        shift = torch.ones(4)\n"
        "        return super().forward(x + shift)\n"
    )
    model = "model={_target_: stray.Net, in_features: 4, out_features: 1}"
    (finding,) = json.loads(cli("check", "--json", model, status=1).out)["findings"]
    assert (Path(finding["file"]).name, finding["line"], finding["setting"]) == (
        "stray.py",
        5,
        "gpu",
    )
    assert "data.val is empty" in cli("check", "data.val.count=0", status=2).err
    assert "Did you mean bias" in cli("check", "model.bais=true", status=2).err


def test_what_virtual_gpus_cannot_run_is_said(cli):
    error = cli("train", "--virtual-gpus=2", "trainer.compile=true", status=2).err
    assert "cannot simulate torch.compile" in error


def test_predict_takes_the_longest_file_names(trained, cli):
    trained("denoise")
    noise(f"in/{'a' * 250}.jpg")
    cli("predict", LAST, "in", "--out", "out")
    assert written() == [f"{'a' * 250}.png"]
