"""Reading configs, and refusing bad ones before anything is written."""

from pathlib import Path

import pytest

from demo import load_config
from devicesafe.engine.cli import SUMMARIES
from devicesafe.engine.config import build
from devicesafe.engine.config.defaults import with_defaults
from devicesafe.failures import InputError
from running import imports_of, python, run

DEFAULT = Path("configs/default.yaml")
pytestmark = pytest.mark.usefixtures("workdir")
PICTURES = "data.train={_target_: demo.data.denoise.NoisyPictures, root: %s}"
BAD_SETTINGS = {
    "batchsize=4": "unknown key batchsize. Did you mean batch_size?",
    "trainer.max_step=4": "unknown key trainer.max_step. Did you mean max_steps?",
    "max_steps=4": "Did you mean trainer.max_steps?",
    "data.trian.count=4": "Did you mean train?",
    "data.train.cuont=4": "unknown argument data.train.cuont. Did you mean count?",
    "optimizer.momentun=0.9": "Did you mean momentum?",
    "seed": "not of the form key=value",
    "seed=[1": "bad YAML",
    "seed=abc": "seed",
    "seed=true": "seed",
    "seed=${nowhere}": "nowhere",
    "batch_size=0": "batch_size must be at least 1",
    "batch_size=2.5": "batch_size",
    "run_dir=": "run_dir is empty",
    "run_dir=configs/default.yaml": "cannot use run_dir",
    "trainer=3": "trainer must hold keys",
    "model=unet": "model must be a block",
    "trainer.compile=2": "true or false",
    "trainer.devices=0": "trainer.devices",
    "trainer.gradient_clip_val=nan": "at least 0",
    "trainer.precision=bf16-mixd": "Did you mean bf16-mixed?",
    "trainer.strategy=dpp": "Did you mean dp?",
    "trainer.num_nodes=2": "needs torchrun or srun",
    "trainer.accumulate_grad_batches=3": "Use 6 or 9.",
    "trainer.callbacks.x._target_=torch.nn.ReLU": "must be a Lightning Callback",
    "checkpoint.monitor=los": "Did you mean loss?",
    "optimizer.lr=-1": "Invalid learning rate",
    "optimizer.lr=nan": "optimizer.lr must be of type float",
    "optimizer.lr=.nan": "optimizer.lr is not a number",
    "optimizer._target_=torch.nn.ModuleList": "optimizer",
    "model.in_features=many": "model.in_features must be of type int",
    "model._target_=torch.nn.Linaer": "Did you mean Linear?",
    "model._target_=mien.Net": "Did you mean mine?",
    "model._target_=demo.model.UNet": "Did you mean models?",
    "model._target_=torch.nn": "not a class or a function",
    "model._target_=torch.nn.Conv2d": "missing a required argument: 'in_channels'",
    "model._target_=dict": "cannot find dict",
    "scheduler.step_size=3": "scheduler needs a _target_",
    "scheduler={_target_: torch.optim.lr_scheduler.StepLR, stepsize: 3}": "step_size?",
    "metrics.m={_target_: torchmetrics.MeanSquaredError, sqared: false}": "Did you mean squared?",
    "data.train.count=0": "data.train is empty",
    "init_from=nowhere.ckpt": "no checkpoint file at nowhere.ckpt",
    PICTURES % "nowhere": "cannot read the folder nowhere",
    PICTURES % "configs": "no pictures",
}


@pytest.mark.parametrize(("setting", "message"), BAD_SETTINGS.items())
def test_a_bad_setting(cli, workdir, setting, message):
    assert message in cli("train", setting, status=2).err
    assert [path.name for path in workdir.iterdir()] == ["configs"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2\n", "line 2: bad YAML: duplicate key seed"),
        (b"trainer:\n\tmax_steps: 1\n", "line 2: bad YAML"),
        ("seed:\xa01\nworkers: 0\n".encode(), "non-breaking spaces"),
        (b"- seed\n", "must hold `key: value` lines"),
        (b"", "must hold `key: value` lines"),
        (b"# caf\xe9\nseed: 1\n", "save it as UTF-8"),
        (b"seed: 1\n", "the config lacks data.train"),
        (b"extends: bad.yaml\n", "extends itself"),
        (b"extends: gone.yaml\n", "cannot read the config configs/gone.yaml"),
        (b"extends: default.yaml\ncheckpoint: {every_n_step: 1}\n", "Did you mean every_n_steps?"),
    ],
)
def test_a_bad_file(cli, content, message):
    Path("configs/bad.yaml").write_bytes(content)
    assert message in cli("train", "--config", "configs/bad.yaml", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_read_like_clean_ones(encoding):
    clean = load_config(DEFAULT)
    DEFAULT.write_text("# café\n" + DEFAULT.read_text(), encoding, newline="\r\n")
    assert load_config(DEFAULT) == clean


@pytest.mark.parametrize("text", ["007", "no", "1.10", "12:30", "1_000", "1e3", "2026-01-02"])
def test_folder_names_stay_text(text):
    config = load_config(DEFAULT, [f"run_dir={text}", f"data.train.root={text}"])
    assert config.run_dir == config.data.train["root"] == text
    DEFAULT.write_text(DEFAULT.read_text().replace("run_dir: run", f"run_dir: {text}"))
    assert load_config(DEFAULT).run_dir == text


def test_values_as_people_type_them():
    typed = [
        "trainer.max_steps=1e3",
        "trainer.precision=32",
        "optimizer.lr=1e-3",
        "seed=${workers}",
    ]
    config = load_config(DEFAULT, [*typed, "model.dims=[1, 2]", "model.dims.0=5", "workers=2"])
    assert (config.trainer.max_steps, config.trainer.precision, config.seed) == (1000, "32", 2)
    assert (config.optimizer["lr"], config.model["dims"]) == (0.001, [5, 2])


def test_layers_and_a_new_target():
    DEFAULT.write_text(DEFAULT.read_text().replace("run_dir: run\n", ""))
    text = "extends: default.yaml\nseed: 1\nworkers: 1\nmodel: {_target_: mine.Net}\n"
    Path("configs/big.yaml").write_text(text + "optimizer: {momentum: 0.9}")
    config = load_config("configs/big.yaml", ["seed=2"])
    assert (config.run_dir, config.seed, config.workers) == ("runs/big", 2, 1)
    assert config.model == {"_target_": "mine.Net"}
    assert config.optimizer == {"_target_": "torch.optim.SGD", "lr": 0.05, "momentum": 0.9}
    config = load_config(DEFAULT, ["optimizer.eps=1", "optimizer._target_=torch.optim.Adam"])
    assert config.optimizer == {"_target_": "torch.optim.Adam", "eps": 1}


def test_a_runs_saved_config_reads_back_the_same(cli):
    settings = ["run_dir=007", "trainer.max_steps=1", "optimizer.lr=1e-5", "trainer.precision=32"]
    cli("train", *settings)
    assert load_config("007/config.yaml") == with_defaults(load_config(DEFAULT, settings))


def test_a_fault_in_the_users_code_keeps_its_traceback(cli):
    with pytest.raises(ValueError, match="my own mistake"):
        cli("train", "model._target_=mine.Buggy")
    Path("needy.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        cli("train", "model._target_=needy.Net")


@pytest.mark.parametrize("name", SUMMARIES)
def test_each_command_has_help(name):
    printed = run(python(name, "--help")).stdout
    assert printed.startswith(f"usage: demo {name}")
    assert SUMMARIES[name] in " ".join(printed.split())


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["train", "sede=1"], 2)])
def test_help_and_typos_need_no_torch(arguments, status):
    imports = imports_of(*arguments, status=status)
    assert "argparse" in imports
    assert "torch" not in imports


def doubling(line):
    """Thirty lines, of which each holds the one before it twice."""
    lines = [line.format(new=f"a{n}", old=f"a{n - 1}") for n in range(1, 30)]
    return "\n".join(["model:", "  a0: &a0 {x: 1}", *lines])


EXCESSIVE = {
    "aliases": (doubling("  {new}: &{new} [*{old}, *{old}]"), "too large"),
    "merge keys": (doubling("  {new}: &{new} {{<<: [*{old}, *{old}]}}"), "too large"),
    "references": (doubling("  {new}: ['${{model.{old}}}', '${{..{old}}}']"), "too large"),
    "references in text": (doubling("  {new}: ${{.{old}}}${{.{old}}}"), "too large"),
    "a long list": ("model: {a: [" + "1," * 100_000 + "]}", "limit is 25,000 values"),
    "a long file": ("# x\n" * 300_000, "limit is 1,000,000 bytes"),
    "deep nesting": ("model: " + "[" * 500 + "]" * 500, "limit is 32 levels"),
    "a circular alias": ("model: &a {inner: *a}", "*a contains itself"),
    "a circular reference": ("model:\n  inner: ${model}", "model refers to itself"),
    "a huge number": ("seed: " + "9" * 9999, "bad YAML"),
}


@pytest.mark.parametrize(("text", "message"), EXCESSIVE.values(), ids=EXCESSIVE)
def test_a_config_past_the_limits_is_refused(cli, text, message):
    Path("configs/big.yaml").write_text(f"extends: default.yaml\n{text}\n")
    assert message in cli("train", "--config=configs/big.yaml", status=2).err


def test_a_deep_override_is_refused(cli):
    assert "32 levels" in cli("train", "model" + ".a" * 2000 + "=1", status=2).err


def test_only_a_folder_called_root_is_text():
    config = load_config(DEFAULT, ["loss={_target_: unusual.Root, root: false}"])
    assert build(config.loss, "loss").root is False
    config = load_config(DEFAULT, ["data.train={_target_: unusual.Root, root: false}"])
    assert build(config.data.train, "data.train").root is False


def test_a_path_that_looks_like_a_reference(cli):
    cli("train", r"run_dir=a\${b}", "trainer.max_steps=1")
    assert "samples 7" in cli("evaluate", "a${b}/checkpoints/last.ckpt").out
    assert "already finished" in cli("train", "--config=a${b}/config.yaml").out


@pytest.mark.parametrize(
    ("text", "value"), [("true", True), ("no", False), ("'true'", True), ("warn", "warn")]
)
def test_deterministic_is_a_truth_value_or_warn(text, value):
    found = load_config(DEFAULT, [f"trainer.deterministic={text}"]).trainer
    assert (found.deterministic, type(found.deterministic)) == (value, type(value))


@pytest.mark.parametrize("setting", ["deterministic=warm", "deterministic=1", "tf32=2"])
def test_a_value_that_is_not_true_or_false_is_refused(setting):
    with pytest.raises(InputError, match=r"trainer\.\w+ must be true"):
        load_config(DEFAULT, [f"trainer.{setting}"])
