"""Credentials reach no file, folder name or message. All of them are made up."""

import copy
import dataclasses
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from demo import load_config, load_model, train
from devicesafe import failures as errors
from devicesafe.engine.config import restore_config
from devicesafe.engine.config.saved import changes, to_stored
from devicesafe.engine.training.devices import launch
from rendering import DEMO, project
from running import LAST, ON_CPU, checkpoint, run

DEFAULT = "configs/default.yaml"
TOKEN, SHORT = "made-up-token-1", "trainer.max_steps=2"
HUB = ["model._target_=hub.net", "model.source=${oc.env:HUB_TOKEN}"]
CODE = """
import torch
from lightning.pytorch.loggers import CSVLogger

def net(source, token=None):
    network = torch.nn.Linear(4, 1)
    network.source = source
    return network

class Remote(CSVLogger):
    def __init__(self, api_key=None, url=None):
        assert api_key
        super().__init__("remote")
"""


@pytest.fixture(autouse=True)
def hub(workdir, monkeypatch):
    Path("hub.py").write_text(CODE)
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setenv("HUB_TOKEN", TOKEN)
    monkeypatch.setattr(errors, "_concealed", {}, raising=False)
    yield
    sys.modules.pop("hub", None)


def leaks(folder="."):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in paths if b"made-up" in os.fsencode(path) + path.read_bytes()]


def test_a_token_is_stored_as_its_reference_and_can_be_renewed(cli, monkeypatch):
    settings = [
        "model._target_=hub.net",
        "secret=${oc.env:HUB_TOKEN}",
        "model.source=https://me:${secret}@host/\\${x}",
        "trainer.loggers={_target_: hub.Remote, api_key: '${oc.env:LOGGER}'}",
    ]
    monkeypatch.setenv("LOGGER", "made-up-key")
    cli("train", *settings, SHORT)
    assert checkpoint()["config"]["model"]["source"] == "https://me:${oc.env:HUB_TOKEN}@host/\\${x}"
    monkeypatch.setenv("HUB_TOKEN", "made-up-token-2")
    assert "from step 2" in cli("train", *settings, "trainer.max_steps=3").out
    assert "from step 3" in cli("train", "--config=run/config.yaml", "trainer.max_steps=4").out
    assert not leaks()

    monkeypatch.delenv("LOGGER")
    cli("evaluate", LAST)
    assert load_model(LAST).source == "https://me:made-up-token-2@host/${x}"
    assert "made-up" not in str(to_stored(restore_config(DEMO, checkpoint()["config"])))
    monkeypatch.delenv("HUB_TOKEN")
    assert "set HUB_TOKEN, or model.source" in cli("evaluate", LAST, status=2).err
    assert load_model(LAST, ["model.source=here"]).source == "here"


def test_other_text_tells_experiments_apart_by_its_hash(cli, monkeypatch):
    settings = ["model._target_=hub.net", "model.source=${oc.env:SOURCE}", "run_dir=null", SHORT]
    printed = ""
    for text in ("made-up-a", "made-up-b", "made-up-a"):
        monkeypatch.setenv("SOURCE", text)
        printed += cli("train", *settings).out
    assert printed.count("already finished") == 1
    assert len(list(Path("runs").iterdir())) == 2
    monkeypatch.setenv("SOURCE", "made-up-c")
    printed += cli("runs").out + cli("train", *settings, "run_dir=runs/default", status=2).err
    printed += cli("evaluate", "runs/default/checkpoints/last.ckpt", status=2).err
    assert "trained with another ${oc.env:SOURCE}" in printed
    assert "made-up" not in printed
    assert not leaks()


@pytest.mark.parametrize(
    ("name", "text", "key", "is_stored", "is_compared"),
    [
        ("WIDTH", "12345678", "a", True, True),
        ("PAD_TOKEN", "0", "a", True, True),
        ("FLIP", "false", "a", True, True),
        ("DATA", "configs", "a", True, True),
        ("KEY_FILE", DEFAULT, "a", True, False),
        ("TOKENIZER", "gpt", "pad_token", False, True),
        ("PGPASSWORD", "12345678", "a", False, False),
        ("WANDB_API_KEY", "a.b$c\\", "a", False, False),
        ("HUB", "text", "api_key", False, False),
    ],
)
def test_what_is_stored_and_compared(monkeypatch, name, text, key, is_stored, is_compared):
    monkeypatch.setenv(name, text)
    setting = [f"model.{key}=${{oc.env:{name}}}"]
    stored = to_stored(load_config(DEFAULT, setting))
    assert stored["model"][key] == (text if is_stored else f"${{oc.env:{name}}}")
    assert restore_config(DEMO, stored, trust=True).model[key] == text
    assert not changes(stored, load_config(DEFAULT, setting))
    monkeypatch.setenv(name, text + "9")
    assert bool(changes(stored, load_config(DEFAULT, setting))) == is_compared


def test_other_code_may_reset_the_resolvers():
    OmegaConf.clear_resolvers()
    assert TOKEN not in str(to_stored(load_config(DEFAULT, HUB)))


def test_a_copied_or_edited_config_keeps_its_references():
    config = load_config(
        DEFAULT, [*HUB, "data.train.url=${oc.env:${.name}}", "data.train.name=HUB_TOKEN"]
    )
    config.loss["copied"] = config.model["source"]
    copies = [copy.copy(config), copy.deepcopy(config), pickle.loads(pickle.dumps(config))]
    for each in [*copies, dataclasses.replace(config, seed=1)]:
        assert TOKEN not in str(to_stored(each))
    config.model["source"] = "typed"
    assert to_stored(config)["model"]["source"] == "typed"


@pytest.mark.parametrize(
    "setting",
    [
        "seed=${oc.env:HUB_TOKEN}",
        "checkpoint.mode=${oc.env:HUB_TOKEN}",
        "run_dir=runs/${oc.env:HUB_TOKEN}",
        "model.in_features=x${oc.env:HUB_TOKEN}",
        "trainer.loggers={_target_: lightning.pytorch.loggers.CometLogger, api_key: made-up-key}",
    ],
)
def test_a_refusal_shows_no_credential(cli, setting):
    assert "made-up" not in cli("train", setting, status=2).err


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.loggers.r._target_=hub.Remote", "trainer.loggers.r.api_key=made-up-key"],
        ["trainer.loggers=[{_target_: hub.Remote, api_key: made-up, url: 'a://me:made-up2@b'}]"],
    ],
)
def test_a_loggers_own_key_is_never_stored(cli, monkeypatch, command, settings):
    monkeypatch.setattr(launch, "call_in_new_process", lambda function, *args: function(*args))
    assert "made-up" not in cli(command, *settings, SHORT).out
    assert not leaks()
    assert "hub.Remote" in next(Path("run").rglob("provenance.json")).read_text()


def test_a_run_that_stored_the_text_continues_and_stops_storing_it(cli, monkeypatch):
    cli("train", *HUB, SHORT)
    for name in ("last", "best"):
        state = checkpoint(name=name)
        state["config"].pop("environment", None)
        state["config"]["model"]["source"] = TOKEN
        torch.save(state, f"run/checkpoints/{name}.ckpt")
    monkeypatch.setenv("HUB_TOKEN", "made-up-token-2")
    assert "from step 2" in cli("train", *HUB).out
    assert not leaks()


@pytest.mark.exhaustive
def test_spawned_ranks_store_no_token():
    train(load_config(DEFAULT, [*HUB, SHORT, ON_CPU, "trainer.devices=2"]))
    assert not leaks()


def git(*arguments):
    author = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    return run(["git", *author, *arguments]).stdout


def test_the_patch_names_private_files_and_copies_the_others(cli):
    names = [".env", "prod.env", "closed [1].txt", "vault/a.txt", "notes.txt"]
    Path("vault").mkdir(0o700)
    for name in names:
        Path(name).write_text("before\n")
    git("init"), git("add", "-A"), git("commit", "-m", "Start")
    for name in names:
        Path(name).write_text("after\n" if name == "notes.txt" else "made-up\n")
    Path("keys.py").write_text("KEY = 'made-up'\n")
    for name in ("keys.py", "closed [1].txt"):
        Path(name).chmod(0o600)
    Path("hub.py").write_text(f"{CODE}\nimport keys\n")
    with Path(DEFAULT).open("a") as file:
        file.write("my_key: made-up-key\n")
    cli("train", SHORT, "trainer.loggers={_target_: hub.Remote, api_key: '${my_key}'}")
    del sys.modules["keys"]

    patch = Path("run", json.loads(Path("run/provenance.json").read_text())[0]["git_diff"])
    assert not leaks("run")
    assert patch.stat().st_mode & 0o777 == 0o600
    for name in [*names[:-1], "keys.py", DEFAULT]:
        assert f"not copied: {name}\n" in patch.read_text()
    git("checkout", ".")
    git("apply", patch)
    assert Path("notes.txt").read_text() == "after\n"


def test_git_ignores_secrets_data_and_results_but_no_source():
    shutil.copy(project("denoise") / ".gitignore", ".")
    git("init")
    ignored = [".env", "a/.env.local", "data/a.png", "a.ckpt", "wandb/a", "mlruns/a", "mlflow.db"]
    kept = ["src/demo/data/a.py", "samples/train/a.png", "src/demo/checkpoints/a.py"]
    assert git("check-ignore", *ignored, *kept).split() == ignored
