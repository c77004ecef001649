"""A checkpoint runs no stranger's code without `--trust`. A call that ran would leave `marker`."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from demo import load_model
from devicesafe.failures import InputError
from rendering import project
from running import LAST, checkpoint, run

TOUCH = {"_target_": "subprocess.run", "args": ["touch", "marker"]}
LINEAR = {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 1}
MODULE = "import torch\nopen('marker', 'w').close()\ndef net(): return torch.nn.Linear(4, 1)"
RELEASED = Path(__file__).parents[1] / "releases/1/one_process/checkpoints/best.ckpt"


@pytest.fixture(autouse=True)
def another_user(workdir, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(workdir / "state"))
    monkeypatch.syspath_prepend(workdir)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("fetched", "bundle")]:
        del sys.modules[name]


def download(path="downloaded.ckpt", data=(), **keys):
    state = torch.load(RELEASED)
    state["state_dict"] = {"model.weight": torch.ones(1, 4), "model.bias": torch.zeros(1)}
    points = {"_target_": "mine.Points", "count": 3}
    state["config"] |= {"model": LINEAR, "data": {"train": points, "val": points, **dict(data)}}
    state["config"] |= keys
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    return path


def assert_refused(path):
    with pytest.raises(InputError, match="--trust"):
        load_model(path)
    assert not Path("marker").exists()


@pytest.mark.parametrize("command", ["evaluate", "predict samples --out=out", "export --out=m.pt2"])
def test_each_command_lists_the_calls_and_takes_the_flag(cli, command):
    name, *rest = command.split()
    shutil.copytree(project("denoise") / "samples/val", "samples")
    val = {"_target_": "demo.data.denoise.NoisyPictures", "root": "samples"}
    path = download(model=TOUCH, loss={"_target_": "os.getcwd"}, data={"val": val})
    message = cli(name, path, *rest, status=2).err
    assert "run(args=['touch', 'marker']) for model; call os.getcwd() for loss" in message
    assert not Path("marker").exists()
    assert "must be a torch.nn.Module" in cli(name, path, *rest, "--trust", status=2).err
    assert Path("marker").exists()


@pytest.mark.parametrize(
    "model",
    [
        LINEAR | {"bias": [{"deep": (TOUCH,)}]},
        LINEAR | {"a.b": TOUCH, "a": {"b": {"_target_": "os.getcwd"}}},
        TOUCH | {"_partial_": True},
        {"_target_": "devicesafe.images.folders.os.system", "command": "touch marker"},
        {"_target_": "torch.nn.modules.module.torch.hub.load"},
        {"_target_": "torch.nn.Linear.load_state_dict"},
        {"_target_": "demo.models.Denoiser.__class__"},
        {"_target_": "torch.load"},
        {"_target_": "torch.package.PackageExporter", "f": "marker"},
        {"_target_": "torchmetrics.text.bert.BERTScore"},
        {"_target_": "devicesafe.engine.config.build", "block": 0, "key": ""},
        {"_target_": "demo.load_model", "checkpoint": "other.ckpt", "trust": True},
        {"_target_": "devicesafe.engine.training.records.lock.lock_folder", "folder": "marker"},
        {"_target_": "demo.project.main"},
        {"_target_": "demo.train", "config": {}},
        {"_target_": "demo.Project", "name": "demo", "objective": "os.system"},
        {"_target_": "demo.data.denoise.torch.load"},
        {"_target_": "posix.mkdir", "path": "marker"},
        {"_target_": "this.${x}"},
    ],
    ids=str,
)
def test_other_ways_to_a_call_are_refused(model):
    assert_refused(download(model=model))
    assert "this" not in sys.modules


@pytest.mark.parametrize("key", ["loss", "objective", "metrics", "val", "collate", "test"])
def test_every_block_that_evaluate_builds_is_judged(cli, key):
    keys = {"data": {key: TOUCH}} if key in ("val", "collate", "test") else {key: TOUCH}
    split = "test" if key == "test" else "val"
    assert "--trust" in cli("evaluate", download(**keys), f"--split={split}", status=2).err
    load_model("downloaded.ckpt")  # which does not need that block
    assert not Path("marker").exists()


def test_blocks_for_training_are_neither_built_nor_in_the_way(cli):
    trainer = {"callbacks": [TOUCH], "loggers": {"a": TOUCH}, "strategy": TOUCH}
    cli("evaluate", download(trainer=trainer, optimizer=TOUCH, scheduler=TOUCH))
    assert not Path("marker").exists()


@pytest.mark.parametrize("listed", [{}, {"model.bias.0": None}])
def test_stored_text_is_not_resolved(listed):
    Path("fetched.py").write_text(MODULE)
    model = LINEAR | {"bias": ("${oc.coerce:fetched.net,1}",)}
    path = download(model=model, environment=listed)
    assert_refused(path) if listed else load_model(path)
    assert not Path("marker").exists()


def test_a_stranger_cannot_read_a_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-token")
    model = LINEAR | {"bias": "${oc.env:MY_TOKEN}"}
    assert_refused(download(model=model, environment={"model.bias": None}))


@pytest.mark.parametrize("path", ["bundle/net.ckpt", "bundle/run/checkpoints/best.ckpt"])
def test_code_that_came_with_the_checkpoint_is_not_the_owners(monkeypatch, path):
    download(path, model={"_target_": "bundle.fetched.net"})
    Path("bundle/fetched.py").write_text(MODULE)
    assert_refused(path)
    monkeypatch.chdir("bundle")
    monkeypatch.syspath_prepend(".")
    assert_refused(download("checkpoints/best.ckpt", model={"_target_": "fetched.net"}))


def test_a_file_in_a_git_project_is_the_owners_once_it_is_tracked():
    Path("fetched.py").write_text(MODULE)
    run(["git", "init"])
    assert_refused(path := download(model={"_target_": "fetched.net"}))
    run(["git", "add", "fetched.py"])
    load_model(path)


def test_a_librarys_block_loads_if_it_was_trained_here_or_is_in_the_configs(cli, monkeypatch):
    block = f"{{_target_: torch.nn.utils.spectral_norm, module: {LINEAR}}}"
    cli("train", f"model={block}", "trainer.max_steps=1")
    cli("evaluate", LAST)
    assert Path("state/demo/trained-blocks").stat().st_mode & 0o077 == 0
    changed = checkpoint()["config"]["model"] | {"eps": 1}
    assert_refused(download(model=changed))

    monkeypatch.setenv("XDG_STATE_HOME", "nowhere")
    assert_refused(LAST)
    load_model(LAST, [f"model={block}"])
    load_model(LAST, trust=True)
    Path("configs/mine.yaml").write_text(f"extends: default.yaml\nmodel: {block}")
    load_model(LAST)


def test_an_override_does_not_vouch_for_the_rest(cli):
    path = download(model=LINEAR | {"bias": TOUCH})
    cli("evaluate", path, "model._target_=torch.nn.Linear", status=2)
    cli("evaluate", path, "model.bias=true")
    assert not Path("marker").exists()


def test_training_and_runs_call_nothing_from_a_checkpoint(cli):
    cli("train", "trainer.max_steps=2", "run_dir=runs/fetched")
    state = checkpoint("runs/fetched")
    state["config"]["trainer"] |= {"callbacks": TOUCH, "loggers": TOUCH, "strategy": TOUCH}
    state["config"]["data"] |= {"test": TOUCH, "inferred": {"bits": None, "more": TOUCH}}
    torch.save(state, "runs/fetched/checkpoints/last.ckpt")
    cli("runs")
    assert "from step 2" in cli("train", "trainer.max_steps=3", "run_dir=runs/fetched").out
    cli("train", "trainer.max_steps=1", f"init_from={download(model=TOUCH)}")
    assert_refused(download(model=TOUCH))  # continuing that run has not made the block one's own
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"_target_": "paper.given", "dataset": TOUCH, "weights": 1}, "loss": None},
        {"data": {"train": {}, "val": {}, "module": TOUCH}},
        {"data": {"other_val": {"night": TOUCH}}},
        {"data": {"other_val": {"night": {"count": TOUCH}}}},
    ],
    ids=["a function as the model", "a data module", "a further set", "its argument"],
)
def test_the_blocks_of_modules_and_further_sets_need_it_too(cli, keys):
    assert "--trust" in cli("evaluate", download(rules_version=2, **keys), status=2).err
    assert not Path("marker").exists()
