"""Each generated project, run as its owner would."""

import shutil
import sys

import pytest

from rendering import SLUGS, own_config, render
from running import ON_CPU, assert_same_weights, python, run, summary, torchrun

exhaustive = pytest.mark.exhaustive


def own_tests(folder, monkeypatch, *arguments, status=0):
    """Runs the project's own tests, and returns pytest's output."""
    monkeypatch.setenv("PYTHONPATH", str(folder / "src"))
    return run(python("-q", *arguments, package="pytest"), status, timeout=900, cwd=folder).stdout


@pytest.mark.parametrize(
    ("task", "selection"),
    [
        ("denoise", "test_smoke or test_device_safety or test_losses or test_denoise"),
        pytest.param("denoise", "", marks=exhaustive),
        pytest.param("frames", "", marks=exhaustive),
        pytest.param("segment", "", marks=exhaustive),
        pytest.param("pairs", "", marks=exhaustive),
    ],
)
def test_own_tests_pass(tmp_path, monkeypatch, task, selection):
    assert " passed" in own_tests(render(tmp_path, task=task), monkeypatch, "-k", selection)


@exhaustive
def test_own_tests_pass_without_the_example(tmp_path, monkeypatch):
    folder = render(tmp_path)
    for name in ("samples", "configs", "src/my_experiment/data", "src/my_experiment/models"):
        shutil.rmtree(folder / name)
    assert "test_gradient_loss_trains" in own_tests(folder, monkeypatch, "-rp")


@exhaustive
def test_the_commands_work_without_the_example(workdir):
    package = render(workdir, project_slug="bare") / "src/bare"
    for name in ("data", "models", "losses"):
        shutil.rmtree(package / name)
    train = "import bare.__main__; sys.argv[1:] = ['train']; sys.exit(bare.__main__.main())"
    run([sys.executable, "-c", f"import sys; sys.path[0] = 'bare/src'; {train}"])
    assert summary()["steps"] == 30


@exhaustive
def test_own_tests_pass_with_batchnorm_and_dropout(tmp_path, monkeypatch):
    folder = render(tmp_path)
    unet = folder / "src/my_experiment/models/unet.py"
    layers = "nn.BatchNorm2d(out_channels), nn.Dropout(0.1), nn.ReLU(),"
    unet.write_text(unet.read_text().replace("nn.ReLU(inplace=True),", layers))
    assert "3 passed" in own_tests(folder, monkeypatch, "-k", "same_result or every_config")


def test_own_tests_name_the_line_of_the_forum_bug(tmp_path, monkeypatch):
    folder = render(tmp_path)
    file = folder / "src/my_experiment/losses/gradient.py"
    lines = file.read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if 'register_buffer("filter_x"' in line)
    lines[number - 1] = "        self.filter_x = step[:, :, None, :].cuda()"
    file.write_text("\n".join(lines))
    selection = "tests/test_device_safety.py::test_gradient_loss"
    assert f"gradient.py:{number}" in own_tests(folder, monkeypatch, selection, status=1)


@exhaustive
@pytest.mark.parametrize(
    ("task", "ranks", "score", "gain"),
    [
        ("denoise", 1, "psnr", 7),
        ("denoise", 2, "psnr", 7),
        ("frames", 1, "psnr", 0.3),
        ("segment", 1, "iou", 0.7),
        ("pairs", 1, "psnr", 0.3),
    ],
)
def test_the_default_run_learns(workdir, task, ranks, score, gain):
    arguments, package = ["train", *own_config(task)], SLUGS[task]
    if ranks == 1:
        run(python(*arguments, package=package))
    else:
        run(torchrun(ranks, *arguments, package=package))
    result = summary("runs/default")
    baseline = result["baseline"][score] if "baseline" in result else 0
    assert result["val"][score] - baseline >= gain


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[exhaustive] * (task != "segment")) for task in SLUGS]
)
def test_first_steps_under_dp_match_the_cpu(cli, task):
    short = [
        "train",
        *own_config(task),
        "trainer.max_steps=2",
        "data.val.crop=32",
        "data.train.crop=24",
        "optimizer={_target_: torch.optim.SGD, lr: 0.01}",
    ]
    cli(*short, ON_CPU, "run_dir=cpu", package=SLUGS[task])
    cli(*short, "--virtual-gpus=4", "trainer.strategy=dp", "run_dir=dp", package=SLUGS[task])
    assert_same_weights("dp", "cpu", within=1e-5)
