"""Using the network elsewhere: `load_model` and `export`."""

import importlib.util
import os
import shutil
from functools import partialmethod
from importlib import import_module
from pathlib import Path

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import demo
import unusual
from rendering import SLUGS, own_config
from running import LAST, checkpoint

exhaustive = pytest.mark.exhaustive
SHORT = "trainer.max_steps=2"


def run_onnx(file, *inputs):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    arrays = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, arrays)]


@pytest.mark.parametrize(("precision", "dtype"), [("32", torch.float32), ("64", torch.float64)])
def test_load_model_needs_only_the_checkpoint(cli, precision, dtype):
    cli(
        "train", SHORT, "model={_target_: mine.Net, dropout: 0.5}", f"trainer.precision={precision}"
    )
    weights = checkpoint()["state_dict"]
    shutil.move(LAST, "alone.ckpt")
    shutil.rmtree("run")
    shutil.rmtree("configs")
    generator = torch.get_rng_state()
    model = demo.load_model(Path("alone.ckpt"))
    assert torch.equal(generator, torch.get_rng_state())
    assert not any(module.training for module in model.modules())
    assert model[0].weight.dtype == dtype
    torch.testing.assert_close(model.state_dict(prefix="model."), weights, rtol=0, atol=0)


def test_each_format_gives_the_networks_output(cli):
    cli("train", SHORT, "model._target_=unusual.TiedNet")
    for suffix in ("safetensors", "pt2", "onnx"):
        assert "differs from the network's" in cli("export", LAST, f"--out=out/net.{suffix}").out
    assert sorted(os.listdir("out")) == ["net.onnx", "net.pt2", "net.safetensors"]
    rebuilt = unusual.TiedNet().eval()
    rebuilt.load_state_dict(load_file("out/net.safetensors"))
    program = torch.export.load("out/net.pt2").module()
    for x in (torch.randn(1, 4), torch.randn(11, 4)):
        outputs = [rebuilt(x), program(x), *run_onnx("out/net.onnx", x)]
        torch.testing.assert_close(outputs, [demo.load_model(LAST)(x)] * 3)


@exhaustive
@pytest.mark.parametrize("task", SLUGS)
def test_the_shipped_networks_take_any_size(cli, task):
    short = [SHORT, "data.train.crop=16", "data.val.crop=24", "run_dir=run"]
    cli("train", *own_config(task), *short, package=SLUGS[task])
    for name in ("net.onnx", "net.pt2"):
        assert "height, width]" in cli("export", LAST, "--out", name, package=SLUGS[task]).out
    model = import_module(SLUGS[task]).load_model(LAST)
    for batch, *size in ((1, 37, 50), (5, 64, 19)):
        x = torch.rand(batch, *([4] if task == "frames" else []), 3, *size)
        expected = list(model(x)) if task == "segment" else [model(x)]
        torch.testing.assert_close(run_onnx("net.onnx", x), expected, rtol=0, atol=1e-4)
        torch.testing.assert_close(torch.export.load("net.pt2").module()(x), model(x))


@exhaustive
def test_an_input_of_several_tensors(cli):
    settings = [f"data.{split}._target_=mine.NestedPoints" for split in ("train", "val")]
    settings += ["data.train.count=9", "data.val.count=1", "loss._target_=mine.LearntLoss"]
    cli(
        "train",
        SHORT,
        *settings,
        "model={_target_: mine.NestedNet, in_features: 4, out_features: 1}",
    )
    cli("export", LAST, "--out=net.onnx")
    parts = {"left": torch.randn(5, 2), "right": torch.randn(5, 2)}
    torch.testing.assert_close(
        run_onnx("net.onnx", *parts.values()), [demo.load_model(LAST)(parts)]
    )


@pytest.mark.parametrize(
    ("model", "suffix", "message"),
    [
        ("DiffersWhenExported", "pt2", "differs from the network's by 1"),
        ("FixesItsBatch", "pt2", "cannot export"),
        ("BranchesOnItsBatch", "onnx", "up to a size of 8"),
        pytest.param("DiffersWhenExported", "onnx", "differs", marks=exhaustive),
    ],
)
def test_a_wrong_export_is_not_kept(cli, workdir, model, suffix, message):
    cli("train", SHORT, f"model._target_=mistakes.{model}")
    file = Path(f"net.{suffix}")
    file.write_text("earlier")
    (line,) = cli("export", LAST, "--out", file, status=1).err.splitlines()
    assert message in line
    assert file.read_text() == "earlier"
    assert sorted(os.listdir()) == ["configs", file.name, "run"]


def test_export_explains_a_missing_input_format_or_package(cli, monkeypatch):
    cli("train", SHORT, "model._target_=mine.OwnLoss", "loss=null")
    assert "no input to compare" in cli("export", LAST, "--out=net.safetensors").out
    assert ".safetensors, .pt2, .onnx" in cli("export", LAST, "--out=net.pt", status=2).err
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install -e ".[export]"' in cli("export", LAST, "--out=a.onnx", status=2).err


def assert_refused(cli, out, kept):
    before = Path(kept).read_bytes()
    assert f"your file {kept} would be" in cli("export", LAST, "--out", out, status=2).err
    assert Path(kept).read_bytes() == before


@pytest.mark.parametrize("suffix", ["safetensors", "pt2", pytest.param("onnx", marks=exhaustive)])
def test_export_replaces_only_its_own_files(cli, monkeypatch, suffix):
    def export_unmarked(out):  # as earlier releases do
        with monkeypatch.context() as patch:
            patch.setattr("devicesafe.engine.commands.export_formats.MARK", {}, raising=False)
            cli("export", LAST, "--out", out)

    cli("train", SHORT)
    cli("export", LAST, f"--out=ours.{suffix}")
    export_unmarked(f"other_weights.{suffix}")
    Path(f"text.{suffix}").write_text("somebody's weights")
    shutil.rmtree("run")
    cli("train", SHORT, "seed=7")
    export_unmarked(f"same_weights.{suffix}")

    for name in ("ours", "same_weights"):
        before = Path(f"{name}.{suffix}").read_bytes()
        cli("export", LAST, f"--out={name}.{suffix}")
        assert Path(f"{name}.{suffix}").read_bytes() != before
    for name in ("other_weights", "text"):
        assert_refused(cli, f"{name}.{suffix}", kept=f"{name}.{suffix}")


@exhaustive
def test_export_replaces_only_its_own_side_file(cli, monkeypatch):
    save = torch.onnx.ONNXProgram.save
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", partialmethod(save, external_data=True))
    cli("train", SHORT, "model={_target_: mine.Net, width: 1000}")  # small weights stay inside
    Path("net.onnx.data").write_text("somebody's weights")
    assert_refused(cli, "net.onnx", kept="net.onnx.data")
    assert not Path("net.onnx").exists()
    os.remove("net.onnx.data")
    for _ in range(2):
        cli("export", LAST, "--out=net.onnx")
