"""Every logger gets the hyperparameters. MLflow and W&B run locally, in `make test-recipes`."""

import json
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from running import python, run, summary

GROUPS = "param_groups={'*.bias': {lr: 0.5}}"


def logger(name, arguments):
    return f"trainer.loggers={{_target_: lightning.pytorch.loggers.{name}, {arguments}}}"


def test_tensorboard_and_csv(cli):
    cli("train", logger("CSVLogger", "save_dir: mine"), "trainer.val_check_interval=20")
    events = EventAccumulator("run/tensorboard").Reload()
    content = events.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["optimizer.lr"].number_value == 0.05
    assert start.hparams["model._target_"].string_value == "torch.nn.Linear"
    table = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    assert [column.name.tag for column in table.metric_infos] == ["val/loss"]
    assert [event.step for event in events.Scalars("val/loss")] == [20, 30]
    settings = yaml.safe_load(next(Path("mine").rglob("hparams.yaml")).read_text())
    assert (settings["optimizer.lr"], settings["batch_size"]) == (0.05, 8)
    assert not [key for key in settings if "loggers" in key]


@pytest.mark.exhaustive
def test_mlflow(workdir, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow", reason="needs mlflow: run `make test-recipes`")
    uri = f"sqlite:///{workdir}/mlflow.db"
    block = logger("MLFlowLogger", f"tracking_uri: '{uri}'")
    assert "warning: " not in run(python("train", GROUPS, block)).stderr
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert found.data.params["optimizer.lr"] == "0.05"
    assert found.data.params["param_groups._.bias.lr"] == "0.5"
    assert found.data.metrics["val/loss"] == summary()["val"]["loss"]

    same_run = f"trainer.loggers.run_id='{found.info.run_id}'"
    run(python("train", GROUPS, block, same_run, "trainer.max_steps=40"))
    assert client.get_run(found.info.run_id).data.metrics["val/loss"] == summary()["val"]["loss"]


@pytest.mark.exhaustive
def test_wandb(workdir, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(workdir / name))
    pytest.importorskip("wandb", reason="needs wandb: run `make test-recipes`")
    run(python("train", logger("WandbLogger", "offline: true, save_dir: '${run_dir}'")))
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = file.read_bytes()
    key, value = b"optimizer.lr", json.dumps(0.05).encode()
    assert value in records[records.index(key) :][: len(key) + 10]
    assert json.dumps(summary()["val"]["loss"]).encode() in records
