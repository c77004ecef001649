"""`sweep` and `runs`."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from devicesafe.engine.training.devices import launch
from running import (
    assert_same_weights,
    checkpoint,
    fault,
    finish,
    imports_of,
    python,
    run,
    slow,
    started,
    summary,
    wait_for,
)

exhaustive = pytest.mark.exhaustive
SHORT = "trainer.max_steps=3"
R2 = ["metrics.r2._target_=torchmetrics.R2Score", "checkpoint.monitor=r2"]


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves starting Python for each run."""
    monkeypatch.setattr(launch, "call_in_new_process", lambda function, *args: function(*args))


@pytest.fixture
def planned(monkeypatch):
    """The configs of a sweep that trains nothing."""
    configs = []

    def note(function, config, fresh):
        configs.append(config)
        return config.run_dir

    monkeypatch.setattr(launch, "call_in_new_process", note)
    return configs


def listed(cli, *arguments):
    return json.loads(cli("runs", "--json", *arguments).out)["runs"]


@pytest.mark.usefixtures("in_this_process")
def test_a_grid_stops_continues_and_is_ranked(cli):
    grid = ["sweep", "optimizer.lr=1e-3,0.1", "seed=0,1", "trainer.max_steps=9"]
    assert "saved at step 4" in cli(*grid, fault("SIGTERM", 4), status=143).err
    assert [(run["steps"], run["finished"]) for run in listed(cli, "run")] == [(4, False)]
    assert "Continuing from step 4" in cli(*grid).out
    runs = listed(cli, "run")
    keys = ["run_dir", "steps", "finished", "settings", "val", "best"]
    assert [list(run) for run in runs] == [keys] * 4
    for each in runs:
        assert (each["steps"], each["finished"]) == (9, True)
        assert each["val"] == summary(each["run_dir"])["val"]
        saved = checkpoint(each["run_dir"])["config"]
        name = f"optimizer.lr={saved['optimizer']['lr']}__seed={saved['seed']}"
        assert each["run_dir"] == f"run/{name}"
        assert each["settings"].keys() == {"seed", "optimizer.lr"}
    losses = [each["val"]["loss"] for each in runs]
    assert losses == sorted(losses)
    header, best, *_ = (line.split() for line in cli("runs", "run").out.splitlines())
    assert header == ["run", "steps", "seed", "optimizer.lr", "val/loss"]
    assert (best[0], best[3]) == (runs[0]["run_dir"], "0.1")
    assert cli("runs", "run", "--best").out == f"{best[0]}/checkpoints/best.ckpt\n"
    cli("train", "optimizer.lr=1e-3", "trainer.max_steps=9", "run_dir=alone")
    assert_same_weights("alone", "run/optimizer.lr=0.001__seed=0")
    again = cli("sweep", "seed=1,0", "trainer.max_steps=9", "optimizer.lr=0.1,0.001")
    assert again.out.count("already finished") == 4


@pytest.mark.usefixtures("in_this_process")
def test_a_sweep_and_other_runs_leave_each_other_alone(cli):
    cli("train", SHORT)
    failed = cli("sweep", SHORT, "optimizer.lr=-1,0.1", status=1)
    assert "Invalid learning rate" in failed.err
    assert "1 of 2 runs failed: run/optimizer.lr=-1" in failed.out
    cli("sweep", SHORT, "optimizer.lr=-1,0.1", "seed=5", status=1)
    cli("train", SHORT, "--fresh")
    folders = ["run", "run/earlier-1", "run/optimizer.lr=0.1", "run/optimizer.lr=0.1+seed=5"]
    assert sorted(each["run_dir"] for each in listed(cli, "run")) == folders


@exhaustive
def test_a_run_that_is_killed_fails_alone(cli):
    printed = cli("sweep", "seed=0,1", SHORT, fault("SIGKILL", 2), status=1)
    assert "1 of 2 runs failed: run/seed=0" in printed.out
    assert summary("run/seed=1")["steps"] == 3


@exhaustive
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_sweep_continues(cli, number):
    grid = ["sweep", "seed=0,1", "checkpoint.every_n_steps=99"]
    with started(python(*grid, slow(0.3))) as process:
        wait_for(Path("training").exists)
        process.send_signal(number)
        printed = finish(process, -number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in printed.stderr
    assert 0 < checkpoint("run/seed=0")["global_step"] < 30
    assert not Path("run/seed=1").exists()
    run(python(*grid))
    cli("train", "run_dir=whole")
    assert_same_weights("run/seed=0", "whole")
    assert summary("run/seed=1")["steps"] == 30


@exhaustive
def test_a_sweep_starts_each_runs_ranks(cli):
    cli("sweep", "trainer.devices=1,2", "trainer.accelerator=cpu")
    assert summary("run/trainer.devices=2")["strategy"] == "ddp"
    assert_same_weights("run/trainer.devices=1", "run/trainer.devices=2", within=1e-5)


def test_commas_in_brackets_and_quotes_do_not_split(cli, planned):
    names = ["a/b", "a_b", "c,d", "x" * 300]
    values = f"model.name=a/b,a_b,'c,d',{names[3]},a/b"
    cli("sweep", values, "+optimizer.betas=[0.1,0.2],(0.3,0.4)", "model.dims={a: 1, b: 2}")
    found = [(config.model["name"], config.optimizer["betas"]) for config in planned]
    assert found == [(name, betas) for name in names for betas in ([0.1, 0.2], [0.3, 0.4])]
    folders = {Path(config.run_dir) for config in planned}
    assert len(folders) == 8
    assert all(folder.parent == Path("run") and len(folder.name) < 200 for folder in folders)


@pytest.mark.parametrize(("first", "step"), [(0, 1), (1, 1), (10, 5)])
def test_a_job_array_runs_each_once(cli, planned, monkeypatch, first, step):
    for task in range(3):
        array = {"ID": first + task * step, "MIN": first, "MAX": first + 2 * step, "STEP": step}
        for name, value in (array | {"COUNT": 3}).items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        cli("sweep", "seed=0,1,2,3,4")
    assert [config.seed for config in planned] == [0, 3, 1, 4, 2]
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "99")
    assert "without gaps" in cli("sweep", "seed=0,1", status=2).err


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "nothing to sweep"),
        ("sede=0,1", "Did you mean seed?"),
        ("batch_size=4,0", "at least 1"),
        ("seed=0,", "empty value"),
        ("seed=range(0,3)", "list the values"),
        ("run_dir=a,b", "cannot be swept"),
        ("seed=0,1 seed=2", "cannot be swept"),
    ],
)
def test_a_bad_grid_trains_nothing(cli, planned, typed, message):
    assert message in cli("sweep", *typed.split(), status=2).err
    assert not planned


def test_a_sweep_under_a_launcher_is_refused(cli, planned, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in cli("sweep", "seed=0,1", status=2).err


def test_runs_follows_the_direction_and_puts_quick_looks_last(cli):
    cli("train", *R2, "optimizer.lr=0.001", "run_dir=runs/a")
    cli("train", *R2, "run_dir=runs/b")
    cli("train", *R2, "trainer.overfit_batches=1", "run_dir=runs/quick")
    cli("train", *R2, fault("nan", 1), "run_dir=runs/failed", status=1)
    shutil.copytree("runs/b", "runs/damaged")
    for file in ("checkpoints/last.ckpt", "checkpoints/best.ckpt", "summary.json", "metrics.csv"):
        Path("runs/damaged", file).write_text("?")
    Path("runs/other").mkdir()
    Path("runs/other/config.yaml").write_text("of: another tool")
    runs = listed(cli)
    assert [Path(run["run_dir"]).name for run in runs] == ["b", "a", "quick", "damaged", "failed"]
    assert runs[0]["val"]["r2"] > runs[1]["val"]["r2"]
    assert "quick look" in cli("runs").out.splitlines()[3]
    assert "no folder nowhere" in cli("runs", "nowhere", status=2).err
    assert listed(cli, "configs") == []


def best(cli, *arguments):
    return Path(cli("runs", "--best", *arguments).out.strip()).parents[1].name


def test_runs_are_ranked_by_their_best_step(cli):
    spike = "scheduler={_target_: torch.optim.lr_scheduler.MultiStepLR, milestones: [4], gamma: 40}"
    often = ["train", "trainer.max_steps=6", "trainer.val_check_interval=2"]
    cli(*often, spike, "run_dir=runs/spike")
    cli(*often, "optimizer.lr=1e-3", "run_dir=runs/mediocre")
    first, second = listed(cli)
    assert first["val"]["loss"] > second["val"]["loss"]
    assert first["best"] == summary("runs/spike")["best"]
    assert first["best"]["step"] == checkpoint("runs/spike", "best")["global_step"] == 4
    assert first["best"]["val"]["loss"] == checkpoint("runs/spike")["best"]
    assert best(cli) == "spike"
    assert "best at step 4" in cli("runs").out.splitlines()[1]


def test_unlike_losses_are_ranked_by_a_common_metric_or_not_at_all(cli):
    small = ["optimizer.lr=1e-5", "loss={_target_: torch.nn.HuberLoss, delta: 0.01}"]
    for folder, metrics in (("runs", R2[:1]), ("bare", [])):
        cli("train", SHORT, *metrics, f"run_dir={folder}/good")
        cli("train", SHORT, *metrics, *small, f"run_dir={folder}/a_small_loss")
    assert best(cli) == "good"
    assert "Ranked by r2, since loss is not the same score" in cli("runs").out
    assert "cannot be ranked" in cli("runs", "bare", "--best", status=2).err
    assert "cannot be ranked" in cli("runs", "bare").out
    cli("train", SHORT, *R2[:1], "data.val.count=9", "run_dir=runs/other_data")
    assert "validated on different data" in cli("runs", "--best", status=2).err


def test_released_runs_are_ranked_with_new_ones(cli, workdir):
    releases = Path(__file__).parents[1] / "releases"
    shutil.copytree(releases / "2/runs/finished", "runs/finished")
    shutil.copytree(releases / "2/runs/warned", "runs/warned")  # with another loss
    config = f"--config={releases}/2/configs/finished.yaml"
    cli("train", config, "optimizer.lr=1e-5", "run_dir=runs/a_new_one")
    runs = listed(cli)
    errors = [run["best"]["val"]["mae"] for run in runs]
    assert errors == sorted(errors)
    assert best(cli) == "warned"
    assert runs[1]["best"] == {"step": 6, "val": summary("runs/finished")["val"]}


def test_runs_imports_no_torch(cli):
    cli("train", SHORT, "run_dir=runs/a")
    imports = imports_of("runs")
    assert "records.stored" in imports
    assert "torch" not in imports
