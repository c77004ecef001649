"""Changing a setting, the code or the data's place, and running again."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from demo import load_config, train
from devicesafe.engine.training import run as engine
from devicesafe.engine.training.records.lock import lock_folder
from devicesafe.failures import Terminated
from running import (
    ON_CPU,
    assert_same_weights,
    checkpoint,
    fault,
    finish,
    logged,
    python,
    run,
    slow,
    started,
    summary,
    torchrun,
)

exhaustive = pytest.mark.exhaustive
RELEASE = Path(__file__).parents[1] / "releases" / "1"
NO_RUN_DIR = "run_dir=null"
SHORT = "trainer.max_steps=3"
CSV_LOGGER = (
    "trainer.loggers={_target_: lightning.pytorch.loggers.CSVLogger, save_dir: '${run_dir}'}"
)
MAE = "metrics.mae._target_=torch.nn.L1Loss"


def contents(folder):
    files = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def starts(folder="run"):
    return json.loads(Path(folder, "provenance.json").read_text())


def test_another_experiment_goes_to_a_sibling_and_is_found_again(cli):
    cli("train", NO_RUN_DIR, SHORT)
    before = contents("runs/default")
    other = ["train", NO_RUN_DIR, "optimizer.lr=1e-2", CSV_LOGGER]
    cli(*other, fault("SIGTERM", 8), status=143)
    assert "Continuing from step 8" in cli(*other).out
    assert sorted(os.listdir("runs")) == ["default", "default+lr=0.01"]
    assert contents("runs/default") == before
    assert Path("runs/default+lr=0.01/lightning_logs").is_dir()
    assert "another experiment" in cli(*other, "run_dir=runs/default", status=2).err
    shutil.rmtree("runs/default")
    assert "runs/default+lr=0.01 has already finished" in cli(*other).out


def test_experiments_with_one_name_get_two_folders(cli):
    three = ["train", NO_RUN_DIR, SHORT, "seed=1", "batch_size=4", "drop_last=true"]
    cli("train", NO_RUN_DIR, SHORT)
    for rate in (0.1, 0.2):
        cli(*three, f"optimizer.lr={rate}")
    name = "runs/default+seed=1+batch_size=4+drop_last=True"
    rates = [checkpoint(folder)["config"]["optimizer"]["lr"] for folder in (name, f"{name}+2")]
    assert rates == [0.1, 0.2]


@pytest.mark.usefixtures("workdir")
def test_python_code_is_told_the_folder():
    def config(*settings):
        return load_config("configs/default.yaml", [NO_RUN_DIR, SHORT, ON_CPU, *settings])

    assert train(config()).run_dir == "runs/default"
    assert train(config("model._target_=mine.Net")).run_dir == "runs/default+model=Net"


def test_a_start_that_saved_nothing_leaves_the_default_folder_free(cli):
    with pytest.raises(ZeroDivisionError):
        cli("train", NO_RUN_DIR, "seed=1", fault("raise", 1))
    assert cli("train", NO_RUN_DIR, SHORT).out.endswith("runs/default\n")


def test_a_live_run_that_has_saved_nothing_keeps_the_default_folder(cli):
    with pytest.raises(ZeroDivisionError):
        cli("train", NO_RUN_DIR, "seed=1", fault("raise", 1))
    lock = lock_folder(Path("runs/default"))
    assert cli("train", NO_RUN_DIR, SHORT).out.endswith("runs/default+seed=0\n")
    lock.release()


def test_fresh_spares_an_experiment_that_arrives_after_the_choice(cli, monkeypatch):
    cli("train", NO_RUN_DIR, SHORT)
    before, choose_folder = contents("runs/default"), engine.choose_folder

    def choose_as_if_empty_at_first(default, identity, taken):
        return choose_folder(default, identity, taken) if taken else default

    monkeypatch.setattr(engine, "choose_folder", choose_as_if_empty_at_first)
    assert cli("train", NO_RUN_DIR, SHORT, "seed=1", "--fresh").out.endswith(
        "runs/default+seed=1\n"
    )
    assert contents("runs/default") == before


@exhaustive
@pytest.mark.usefixtures("workdir")
def test_jobs_that_start_together_get_a_folder_each():
    first, second = (python("train", NO_RUN_DIR, slow(0.3), f"seed={seed}") for seed in (1, 2))
    third = torchrun(2, "train", NO_RUN_DIR, slow(0.3), "seed=3", "--fresh")
    with started(first) as one, started(second) as two, started(third) as three:
        for process in (one, two, three):
            finish(process)
    folders = list(Path("runs").iterdir())
    assert sorted(checkpoint(folder)["config"]["seed"] for folder in folders) == [1, 2, 3]


def test_fresh_moves_the_run_aside_whole(cli):
    cli("train", SHORT, "--fresh")
    Path("run/notes.txt").write_text("mine")
    first = contents("run")
    assert "run/earlier-1" in cli("train", SHORT, "seed=1", "--fresh").out
    Path("run/checkpoints/last.ckpt").write_text("damaged")
    stopped = cli("train", "seed=2", "--fresh", fault("SIGTERM", 8), status=143)
    assert "without --fresh to continue" in stopped.err
    assert contents("run/earlier-1") == first
    assert Path("run/earlier-2/checkpoints/last.ckpt").read_text() == "damaged"
    cli("train", "seed=2")
    cli("train", "seed=2", "run_dir=whole")
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")


def test_fresh_moves_nothing_for_a_bad_setting_or_from_the_project(cli):
    cli("train", SHORT, "run_dir=.")
    before = contents(".")
    cli("train", "run_dir=.", "--fresh", "optimizer.lr=-1", status=2)
    assert "whole project" in cli("train", "run_dir=.", "--fresh", status=2).err
    assert contents(".") == before


def test_a_requeued_job_is_fresh_only_once(cli, monkeypatch):
    cli("train", SHORT)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # its first attempt never reached the folder
    cli("train", "--fresh", fault("SIGTERM", 8), status=143)
    assert "Continuing from step 8" in cli("train", "--fresh").out
    assert [path.name for path in Path("run").glob("earlier*")] == ["earlier-1"]


@exhaustive
def test_restarted_ranks_are_fresh_only_once(cli):
    cli("train", SHORT)
    command = ["train", "--fresh", fault("SIGKILL", 14, rank=1)]
    assert "from step 10" in run(torchrun(2, *command, options=["--max-restarts=1"])).stdout
    assert [path.name for path in Path("run").glob("earlier*")] == ["earlier-1"]


@pytest.fixture
def own_model(workdir, monkeypatch):
    """Writes the user's module, as an editor would between two commands."""

    def write(width):
        Path("own.py").write_text(f"import mine\ndef net():\n    return mine.Net(width={width})\n")
        sys.modules.pop("own", None)
        return "model._target_=own.net"

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("own", None)


def test_weights_that_no_longer_fit_the_source(workdir, own_model, capsys):
    def config(*settings):
        return load_config("configs/default.yaml", [ON_CPU, *settings])

    sys.path.insert(0, str(workdir))
    try:
        with pytest.raises(Terminated):
            train(config(own_model(3), fault("SIGTERM", 3)))
        with pytest.raises(ValueError, match=r"do not fit the model.* Add --fresh"):
            train(config(own_model(4)))
    finally:
        sys.path.remove(str(workdir))
    assert "own.py" in capsys.readouterr().err
    assert checkpoint()["global_step"] == 3


def test_a_run_records_how_to_repeat_it(cli, own_model):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run([*git, *arguments])
    config = Path("configs/default.yaml")
    edited = config.read_text() + "drop_last: true\n"
    config.write_text(edited)
    cli("train", own_model(3), SHORT)
    (start,) = starts()
    assert start["command"] == f"demo train model._target_=own.net {SHORT}"
    assert start["packages"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert start["git_commit"] == run([*git, "rev-parse", "HEAD"]).stdout.strip()
    assert {"own.py", "demo/objective.py"} <= start["source"].keys()
    run([*git, "clone", ".", "clone"])
    run([*git, "apply", f"../run/{start['git_diff']}"], cwd="clone")
    assert Path("clone", config).read_text() == edited
    assert Path("clone/own.py").read_text() == Path("own.py").read_text()


def test_a_metric_may_be_added_but_not_redefined(cli):
    cli("train", fault("SIGTERM", 12), status=143)
    assert "Continuing from step 12" in cli("train", MAE).out
    assert summary()["val"]["mae"] == float(logged()[-1]["val/mae"])
    assert "metrics.mae" in cli("train", MAE.replace("L1", "MSE"), status=2).err


def write_points(folder, shift=0):
    Path(folder).mkdir()
    for number in range(9):
        Path(folder, f"{number}.txt").write_text(str(number + shift * (number == 5)))
    return f"data.train={{_target_: mine.PointFiles, folder: {folder}}}"


def test_the_data_and_the_run_folder_may_move(cli):
    data = write_points("here")
    cli("train", data, "run_dir=whole")
    cli("train", data, fault("SIGTERM", 8), status=143)
    Path("here").rename("there")
    Path("run").rename("moved")
    continued = cli("train", data.replace("here", "there"), "run_dir=moved")
    assert "Continuing from step 8" in continued.out
    assert not continued.err
    assert_same_weights("moved", "whole")


def test_fresh_leaves_the_data_in_a_run_folder(cli):
    Path("run").mkdir()
    data = write_points("run/data")
    for _ in range(2):
        cli("train", data, SHORT, "--fresh")
    assert len(os.listdir("run/data")) == 9
    assert checkpoint("run/earlier-1")["global_step"] == 3


def test_other_data_of_the_same_size_is_another_experiment(cli):
    data = write_points("clean")
    cli("train", NO_RUN_DIR, SHORT, data)
    noisy = write_points("noisy", shift=1)
    shutil.rmtree("clean")
    assert cli("train", NO_RUN_DIR, SHORT, noisy).out.endswith("runs/default+folder=noisy\n")
    shutil.copytree("noisy", "clean")
    assert "folder=noisy has already finished" in cli("train", NO_RUN_DIR, SHORT, data).out


def test_a_released_run_in_the_default_folder_is_found_listed_and_spared(cli):
    shutil.copytree(RELEASE / "one_process", "runs/config")
    shutil.copy(RELEASE / "one_process/config.yaml", "config.yaml")
    (listed,) = json.loads(cli("runs", "--json").out)["runs"]
    assert (listed["steps"], listed["finished"]) == (8, False)
    assert "mae" in listed["val"]
    assert cli("train", "--config=config.yaml", NO_RUN_DIR, "seed=9").out.endswith(
        "config+seed=9\n"
    )
    assert "Continuing from step 8" in cli("train", "--config=config.yaml", NO_RUN_DIR).out


def test_init_from_loads_what_fits_on_request(cli):
    cli("train", "model={_target_: mine.Net, width: 4}", SHORT)
    command = ["train", "run_dir=next", "init_from=run/checkpoints/last.ckpt", "optimizer.lr=0"]
    grown = [*command, SHORT, "model._target_=mine.GrownNet"]
    assert "init_strict=false" in cli(*grown, status=2).err
    listed = cli(*grown, "init_strict=false").err
    assert "3.weight ([1, 4] -> [2, 4]), 3.bias ([1] -> [2])" in listed
    assert "not in the file, and left as initialised: 4.weight, 4.bias" in listed
    old, new = checkpoint("run")["state_dict"], checkpoint("next")["state_dict"]
    assert torch.equal(old["model.0.weight"], new["model.0.weight"])
    assert "no weight" in cli(*command, "init_strict=false", "run_dir=x", status=2).err
