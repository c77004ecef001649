"""What users of Hydra and Lightning type is understood, or answered with what to write."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from demo import load_config
from devicesafe.engine.config import build
from devicesafe.engine.config.defaults import with_defaults
from devicesafe.engine.config.saved import flatten
from rendering import own_config
from running import assert_same_weights, checkpoint

pytestmark = pytest.mark.usefixtures("workdir")
DEFAULT = "configs/default.yaml"
ADAM = "optimizer._target_=torch.optim.Adam"
ONE_STEP = ["trainer.max_steps=1", "data.val.crop=8", "batch_size=1", "model.width=1"]


def early_stopping(package, monitor):
    block = f"_target_: {package}.callbacks.EarlyStopping, monitor: {monitor}"
    return f"trainer:\n  callbacks:\n    early: {{{block}}}"


def extending(text, name="mine", base="default.yaml"):
    """Writes a config that extends `base`, and returns its path."""
    Path(f"configs/{name}.yaml").write_text(f"extends: {base}\n{text}\n")
    return f"configs/{name}.yaml"


@pytest.mark.parametrize(
    ("typed", "key", "value"),
    [
        ("trainer.accelerator=gpu", "trainer.accelerator", "cuda"),
        ("trainer.accelerator=${oc.env:WHERE}", "trainer.accelerator", "cuda"),
        ("trainer.precision=bf16", "trainer.precision", "bf16-mixed"),
        ("trainer.precision=16", "trainer.precision", "16-mixed"),
        ("trainer.precision=FP32", "trainer.precision", "32-true"),
        ("trainer.strategy=None", "trainer.strategy", "auto"),
        ("trainer.max_steps=${oc.env:STEPS}", "trainer.max_steps", 1000),
        ("trainer.devices=-1", "trainer.devices", "auto"),
        ("trainer.devices=${oc.env:COUNT}", "trainer.devices", 2),
        ("trainer.max_epochs=-1", "trainer.max_steps", 30),
        ("trainer.limit_val_batches=1.0", "trainer.limit_val_batches", None),
        ("trainer.val_check_interval=1", "trainer.val_check_interval", 1),
        ("+optimizer.weight_decay=1e-4", "optimizer.weight_decay", 0.0001),
        ("++optimizer.lr=1", "optimizer.lr", 1),
        ("optimizer.lr=${oc.env:LR}", "optimizer.lr", 0.001),
        ("optimizer.lr=${oc.env:UNSET,0.5}", "optimizer.lr", 0.5),
        ("optimizer.betas=(0.9, 0.999)", "optimizer.betas", [0.9, 0.999]),
        ("trainer.gradient_clip_val=None", "trainer.gradient_clip_val", None),
        ("scheduler=none", "scheduler", None),
        ("init_from=None", "init_from", None),
        ("run_dir=null", "run_dir", "runs/default"),
        ("model.bias=None", "model.bias", None),
        ("loss.reduction=none", "loss.reduction", "none"),
        ("loss.reduction='None'", "loss.reduction", "None"),
        ("data.test.count=5", "data.test._target_", "mine.Points"),
    ],
)
def test_a_plain_meaning_is_accepted(monkeypatch, typed, key, value):
    for name, text in {"LR": "1e-3", "WHERE": "gpu", "COUNT": "2", "STEPS": "1e3"}.items():
        monkeypatch.setenv(name, text)
    found = dict(flatten(asdict(load_config(DEFAULT, [typed]))))[key]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("trainer.devices=[0,1]", "CUDA_VISIBLE_DEVICES=0,1"),
        ("trainer.devices=2,3", "CUDA_VISIBLE_DEVICES=2,3"),
        ("trainer.accelerator=cuda:1", "CUDA_VISIBLE_DEVICES=1"),
        ("trainer.accelerator=tpu", "Choose from: auto, cpu, cuda."),
        ("trainer.precision=16-true", "write 16-mixed"),
        ("trainer.val_check_interval=1.0", "counts optimizer steps"),
        ("trainer.val_check_interval=0.25", "counts optimizer steps"),
        ("trainer.limit_val_batches=0.1", "counts batches"),
        ("ckpt_path=last.ckpt", "continues the run in run_dir. init_from=FILE starts"),
        ("data.train.root=", "data.train.root is empty"),
        ("data.val.root=${oc.env:UNSET,''}", "data.val.root is empty"),
        ("optimizer.lr=${oc.env:UNSET}", "'UNSET' not found"),
        ("run_dir=${now:%H}", "${oc.env:NAME}"),
        ("optimizer.lr=0.1,0.2", "use `sweep`"),
        ("seed=1,2", "use `sweep`"),
        ("~scheduler", "write scheduler=null"),
        ("lr=0.1", "Write optimizer.lr."),
        ("model.lr=0.1", "Write optimizer.lr."),
        ("data.batch_size=4", "Did you mean batch_size, at the top level?"),
        ("data.num_workers=4", "Write workers."),
        ("trainer.min_epochs=3", "Remove it"),
        ("trainer.gpus=2", "Write trainer.devices"),
        ("trainer.fast_dev_run=true", "trainer.max_steps=1"),
        ("trainer.profiler=simple", "trainer.profile_steps"),
        ("experiment=big", "--config"),
        ("model={class_path: mine.Net, init_args: {width: 3}}", "write _target_"),
        ("model._args_=[4]", "by its name"),
        ("optimizer={_target_: torch.optim.Adam, betas: (0.9, 0.99)}", "square brackets"),
        ("optimizer={_target_: torch.optim.Adam, betas: '0.9, 0.99'}", "betas must be a list"),
        ("--trainer.max_steps=3", "key=value, without dashes"),
        ("trainer.strategy=deepspeed", "write fsdp"),
        ("loss.reduction=None", "Write mean"),
        ("optimizer.lr=None", "optimizer.lr is empty"),
        ("model._partial_=true", "remove model._partial_"),
        ("metrics={_target_: torch.nn.L1Loss, _partial_: true}", "remove metrics._partial_"),
        ("--multirun", "sweep key=a,b,c"),
    ],
)
def test_anything_else_is_told_what_to_write(cli, workdir, typed, message):
    assert message in cli("train", typed, status=2).err
    assert [path.name for path in workdir.iterdir()] == ["configs"]


def test_another_tools_command(cli):
    assert "write: train" in cli("fit", status=2).err
    assert "as in: train seed=1" in cli("seed=1", status=2).err


def test_the_environment_gives_each_argument_its_own_type(monkeypatch):
    monkeypatch.setenv("N", "1.10")
    number = load_config(DEFAULT, ["model._target_=torch.nn.ELU", "model.alpha=${oc.env:N}"])
    assert build(number.model, "model").alpha == 1.1
    text = load_config(DEFAULT, ["loss.reduction=${oc.env:N}"])
    assert build(text.loss, "loss").reduction == "1.10"
    weighted = "loss={_target_: demo.losses.WeightedSum, terms: {a: {_target_: torch.nn.L1Loss}}}"
    loss = build(load_config(DEFAULT, [weighted, "loss.weights.a=${oc.env:N}"]).loss, "loss")
    assert float(loss(torch.ones(1), torch.zeros(1))["loss"]) == pytest.approx(1.1)


def test_a_hydra_config_trains_as_the_plain_one(cli):
    hydra = extending(
        "optimizer:\n  _target_: torch.optim.Adam\n  _partial_: true\n  betas: (0.8, 0.9)\n"
        "model: {_convert_: all}\ncheckpoint: {monitor: val/loss}\n"
        + early_stopping("pytorch_lightning", "val/loss")
    )
    assert not cli("train", "--config", hydra).err
    assert checkpoint()["config"]["optimizer"] == {
        "_target_": "torch.optim.Adam",
        "betas": [0.8, 0.9],
    }
    assert any("EarlyStopping" in name for name in checkpoint()["callbacks"])
    cli("train", ADAM, "optimizer.betas=[0.8, 0.9]", "run_dir=plain")
    assert_same_weights("run", "plain")
    assert load_config(extending("optimizer: {_partial_: true}")) == load_config(DEFAULT)


def test_partial_elsewhere_gives_a_callable():
    block = {"_target_": "torch.nn.GroupNorm", "_partial_": True, "num_groups": 2}
    assert repr(build(block, "model.norm")(num_channels=6)) == repr(torch.nn.GroupNorm(2, 6))


def test_a_monitor_in_lightnings_spelling(cli):
    file = extending(early_stopping("lightning.pytorch", "val_loss"))
    assert "Did you mean val/loss?" in cli("train", "--config", file, status=2).err


def test_a_key_that_is_referred_to_is_a_variable(cli):
    file = extending("data_dir: samples\ndata:\n  train:\n    root: ${data_dir}/train")
    assert load_config(file).data.train["root"] == "samples/train"
    assert load_config(file, ["data_dir=mine"]).data.train["root"] == "mine/train"
    assert load_config(file, ["data.train.root=other"]).data.train["root"] == "other"
    assert "data_dir" not in vars(load_config(file))
    assert "unknown key spare" in cli("train", "--config", extending("spare: 1"), status=2).err


def test_extends_takes_a_list(cli):
    extending("seed: 1\nbatch_size: 2", "small")
    extending("seed: 2\nworkers: 3", "busy")
    config = load_config(extending("workers: 4", base="[small.yaml, busy.yaml]"))
    assert (config.seed, config.batch_size, config.workers) == (2, 2, 4)
    for base, message in (("[small.yaml, mine.yaml]", "extends itself"), ("{a: b}", "a list")):
        assert message in cli("train", "--config", extending("", base=base), status=2).err


def test_a_saved_config_keeps_text_that_looks_like_python(cli):
    settings = ["trainer.max_steps=1", "data.test={_target_: a.b, c: 'None', d: '(1, 2)'}"]
    cli("train", *settings)
    assert load_config("run/config.yaml") == with_defaults(load_config(DEFAULT, settings))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data.train.crop=[64,64]", "data.train.crop must be one value, not [64, 64]."),
        ("data.train.root=None", "data.train.root is empty"),
        ("loss.weights=[1,1]", "loss.weights must be names and values"),
        ("model.width=", "model.width is empty"),
    ],
)
def test_an_argument_of_the_wrong_kind(cli, typed, message):
    assert message in cli("train", *own_config("denoise"), typed, status=2).err
