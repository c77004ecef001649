"""scripts/train.sbatch on a real SLURM of one node, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rendering import project
from running import (
    HARD,
    ON_CPU,
    assert_same_weights,
    checkpoint,
    free_port,
    logged,
    run,
    slow,
    started,
    wait_for,
)

pytestmark = pytest.mark.skipif(
    not shutil.which("slurmctld") or os.geteuid() != 0,
    reason="needs root, and Debian's slurmctld, slurmd, slurm-client and munge",
)

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def tracking():
    """How SLURM finds a job's processes, which decides who gets its signals."""
    return "linuxproc"


@pytest.fixture
def submit(workdir, monkeypatch, tracking):
    with contextlib.ExitStack() as stack:
        # Not tmp_path, because a socket needs a short path.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        config = CONFIG.format(host=host, ports=ports, folder=folder, tracking=tracking)
        (folder / "slurm.conf").write_text(config)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        stack.enter_context(started(["munged", "--foreground", "--force", *options]))
        wait_for((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(started([daemon, "-D"]))
        wait_for(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")

        def sbatch(*arguments, options=("--ntasks-per-node=2",)):
            script = project("denoise") / "scripts/train.sbatch"
            command = ["sbatch", "--parsable", *options, "--output=log", script]
            job = run([*command, *arguments, ON_CPU]).stdout.strip()
            stack.callback(wait_for, lambda: state(job) not in ("RUNNING", "COMPLETING"))
            stack.callback(ask, "scancel", job)
            return job

        yield sbatch


def state(job):
    return ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")


def test_a_warned_job_requeues_and_ends_on_the_same_weights(submit, cli):
    job = submit(*HARD, slow(0.2), "workers=1")
    wait_for(Path("training").exists)
    run(["scancel", "--batch", "--signal=USR1", job])
    wait_for(lambda: state(job) == "PENDING")
    step = checkpoint()["global_step"]
    assert 0 < step < 30
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"))
    assert state(job) == "COMPLETED", Path("log").read_text()
    assert f"Continuing from step {step}: strategy ddp, 1 node(s), 2 cpu" in Path("log").read_text()
    cli("train", *HARD, ON_CPU, "trainer.devices=2", "run_dir=whole")
    assert_same_weights("run", "whole")
    assert logged("run") == logged("whole")


@pytest.mark.exhaustive
def test_slurm_itself_warns_before_the_time_limit(submit, cli):
    job = submit(*HARD, slow(1), "trainer.max_steps=70")
    wait_for(Path("training").exists)
    run(["scontrol", "update", f"JobId={job}", "TimeLimit=2"])
    wait_for(lambda: state(job) == "PENDING")
    run(["scontrol", "update", f"JobId={job}", "TimeLimit=60"])
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"), seconds=240)
    assert "Continuing from step" in Path("log").read_text()
    cli("train", *HARD, ON_CPU, "trainer.devices=2", "trainer.max_steps=70", "run_dir=whole")
    assert_same_weights("run", "whole")


@pytest.mark.exhaustive
def test_a_sweep_spreads_over_an_array_whose_tasks_requeue_alone(submit, cli):
    job = submit("sweep", "seed=0,1,2", slow(1), "--fresh", options=["--array=1-2"])
    wait_for(lambda: len(list(Path().glob("run/*/checkpoints/last.ckpt"))) == 2)
    run(["scancel", "--batch", "--signal=USR1", f"{job}_2"])  # the task with the array's own id
    wait_for(lambda: state(job).split() == ["COMPLETED"] * 2, seconds=400)
    starts = [json.loads(Path(f"run/seed={n}/provenance.json").read_text()) for n in range(3)]
    assert [len(each) for each in starts] == [1, 2, 1]
    cli("train", "seed=1", ON_CPU, "run_dir=whole")
    assert_same_weights("run/seed=1", "whole")


@pytest.mark.exhaustive
def test_a_task_count_that_contradicts_the_config_fails(submit):
    job = submit("trainer.devices=4")
    wait_for(lambda: state(job) == "FAILED")
    assert "trainer.devices=4 contradicts the launcher" in Path("log").read_text()


@pytest.mark.exhaustive
def test_a_failed_rank_ends_the_job(submit):
    job = submit("trainer.callbacks.fault={_target_: hardware.FailsBehindNccl}")
    wait_for(lambda: state(job) == "FAILED")
    assert "ZeroDivisionError: my own mistake" in Path("log").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tracking", "options"),
    [
        ("linuxproc", []),
        ("pgid", []),
        ("linuxproc", ["--full", "--signal=TERM"]),
        ("linuxproc", ["--batch", "--signal=TERM"]),
    ],
)
def test_a_cancelled_job_saves_and_is_not_requeued(submit, options):
    upload = "trainer.loggers=[{_target_: hardware.SlowUpload}]"
    job = submit(slow(3), upload, "checkpoint.every_n_steps=1000")
    wait_for(Path("training").exists)
    run(["scancel", *options, job])
    wait_for(lambda: state(job) in ("CANCELLED", "FAILED"))
    log = Path("log").read_text()
    assert Path("run/checkpoints/last.ckpt").exists(), log
    assert Path("uploaded").exists(), log
    assert f"Stopped and saved at step {checkpoint()['global_step']}" in log


@pytest.mark.exhaustive
def test_each_rank_has_cores_for_its_workers(submit):
    job = submit(slow(1))
    wait_for(Path("training").exists)
    assert " CPUs=8 " in ask("scontrol", "--oneliner", "show", "step", f"{job}.0")
