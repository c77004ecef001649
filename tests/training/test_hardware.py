"""What clusters and GPUs need from the engine, as far as a CPU shows it. See also tests/cuda/."""

import contextlib
import fcntl
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from demo import load_config
from devicesafe.engine.training.devices.layout import plan
from hardware import OneLargeLayer, flock_is_unsupported
from rendering import REPO
from running import (
    ON_CPU,
    TWO_RANKS,
    assert_same_weights,
    checkpoint,
    fault,
    finish,
    python,
    run,
    slow,
    started,
    wait_for,
)

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("workdir")


def train_after(statements, *arguments):
    """The command, in a process that first pretends to be on another machine."""
    script = f"{statements}; from demo.__main__ import main; raise SystemExit(main())"
    return [sys.executable, "-c", script, "train", *arguments]


def ddp_block(settings):
    return f"trainer.strategy={{_target_: lightning.pytorch.strategies.DDPStrategy, {settings}}}"


def allowed(package, releases, extra=None):
    library = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    for line in library["dependencies"] + library["optional-dependencies"].get(extra, []):
        if (requirement := Requirement(line)).name == package:
            releases = list(requirement.specifier.filter(releases))
    return releases


def test_a_project_takes_only_tested_and_uncompromised_releases_of_lightning():
    releases = ["2.5.6", "2.6.1", "2.6.2", "2.6.3", "2.6.4", "2.7.0"]
    assert allowed("lightning", releases, "train") == ["2.6.1", "2.6.4"]


def test_a_project_takes_only_tested_releases_of_torch_and_the_checker_any_later_one():
    releases = ["2.10.0", "2.11.0", "2.16.1", "2.17.0"]
    assert allowed("torch", releases, "train") == ["2.11.0", "2.16.1"]
    assert allowed("torch", releases) == releases[1:]


@pytest.mark.parametrize(
    ("setting", "convolutions", "products"),
    [("null", True, False), ("false", False, False), ("true", True, True)],
)
def test_tf32_holds_in_training_and_evaluation(cli, setting, convolutions, products):
    model = "model={_target_: hardware.ShowsTF32}"
    out = cli("train", model, f"trainer.tf32={setting}", "trainer.max_steps=1").out
    scored = cli("evaluate", "run/checkpoints/last.ckpt").out
    for text in (out, scored):
        shown = {line for line in text.splitlines() if line.startswith("TF32")}
        assert shown == {f"TF32 in convolutions: {convolutions}, in products: {products}"}
    assert torch.backends.cudnn.allow_tf32  # PyTorch's defaults are back
    assert not torch.backends.cuda.matmul.allow_tf32


@exhaustive
@pytest.mark.parametrize(
    "statement",
    ["torch.backends.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('medium')"],
)
def test_tf32_is_turned_off_for_a_run_after_code_has_turned_it_on(statement):
    script = f"""
import torch
from demo.__main__ import main

{statement}
before = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
assert main() == 0
assert torch.backends.cuda.matmul.fp32_precision == before[0]
assert torch.backends.mkldnn.matmul.fp32_precision == before[1]
torch.get_float32_matmul_precision()  # it raises if torch's older flags contradict the new ones
"""
    settings = ["model={_target_: hardware.ShowsTF32}", "trainer.tf32=false", "trainer.max_steps=1"]
    printed = run([sys.executable, "-c", script, "train", *settings]).stdout
    assert "TF32 in convolutions: False, in products: False" in printed


def test_16_mixed_gets_past_a_step_without_gradients(cli):
    command = ["train", "--virtual-gpus=1", "loss={_target_: hardware.NothingToLearn}"]
    command += ["scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 1}"]
    cli(*command, "trainer.max_steps=3", "run_dir=float32")
    cli(*command, "trainer.max_steps=3", "trainer.precision=16-mixed")
    assert_same_weights("run", "float32")
    assert checkpoint()["lr_schedulers"] == checkpoint("float32")["lr_schedulers"]


@exhaustive
def test_fsdp_puts_only_shards_on_a_gpu_and_gathers_them_on_rank_0(cli):
    settings = ["--virtual-gpus=2", "trainer.strategy=fsdp", "trainer.max_steps=1"]
    settings += ["model={_target_: hardware.OneLargeLayer}"]
    settings += ["metrics.peak={_target_: hardware.notes_peak, _partial_: true}"]
    cli("train", *settings, "trainer.callbacks.setup={_target_: hardware.NotesSetup}")
    weights = sum(weight.nbytes for weight in OneLargeLayer().parameters())
    first, second = (json.loads(Path(f"setup-{rank}.json").read_text()) for rank in (0, 1))
    assert 0.5 * weights < first["peak_bytes"] < 0.7 * weights
    assert second["peak_bytes"] < 0.7 * weights
    assert (first["saved_bytes"], second["saved_bytes"]) == (weights, 0)


@exhaustive
def test_under_fsdp_a_slow_preflight_ends_before_the_other_ranks_give_up(cli):
    settings = ["--virtual-gpus=2", "trainer.strategy=fsdp", "trainer.max_steps=1"]
    done = cli("train", *settings, "model={_target_: hardware.Dawdles}", "trainer.timeout=40")
    assert "too little memory or time" in done.err


@exhaustive
def test_fsdp_keeps_tied_weights_tied(cli):
    settings = ["model={_target_: unusual.TiedNet}", "micro_batch_size=4", "drop_last=true"]
    cli("train", *settings, ON_CPU, "run_dir=one")
    cli("train", *settings, *TWO_RANKS, "trainer.strategy=fsdp")
    assert_same_weights("run", "one", within=1e-5)


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [
        ("gpu7,gpu9", "gpu7"),
        ("gpu[08-11]", "gpu08"),
        ("gpu[3,5-7],big[1-2]", "gpu3"),
        ("r[1-2]n[3-4]", "r1n3"),
        ("dgx-a100-[009,012]", "dgx-a100-009"),
        ("a.cluster,b[1-2]", "a.cluster"),
    ],
)
def test_ranks_under_srun_meet_on_the_first_node(monkeypatch, nodelist, first):
    step = {"STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "2", "STEP_NODELIST": nodelist, "JOB_ID": "1"}
    step |= {"PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    monkeypatch.setattr(os, "environ", os.environ | {f"SLURM_{key}": step[key] for key in step})
    plan(load_config("configs/default.yaml", [ON_CPU]).trainer)
    assert os.environ["MASTER_ADDR"] == first
    if shutil.which("scontrol"):
        Path("slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
        env = os.environ | {"SLURM_CONF": "slurm.conf"}
        assert run(["scontrol", "show", "hostnames", nodelist], env=env).stdout.split()[0] == first


@exhaustive
def test_a_strategy_block_sets_the_timeout():
    block = ddp_block("timeout: {_target_: datetime.timedelta, seconds: 15}")
    command = python("train", *TWO_RANKS, block, fault("hang", 3, rank=1))
    assert "timeout=15 seconds" in run(command, status=1, timeout=90).stderr


@exhaustive
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [("process_group_backend: nccl", "cannot be nccl"), ("timeout: 30", "trainer.timeout")],
)
def test_a_strategy_block_that_cannot_hold_is_refused(cli, settings, complaint):
    assert complaint in cli("train", *TWO_RANKS, ddp_block(settings), status=2).err


@exhaustive
@pytest.mark.parametrize(("hosts", "refused"), [(("one", "two"), True), (("one", "one"), False)])
def test_nodes_whose_names_resolve_to_loopback(hosts, refused):
    """Two agents on one machine can talk over loopback. Two machines cannot."""
    env = {name: text for name, text in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env |= {"RENDEZVOUS": Path("store").absolute().as_uri(), "WORLD_SIZE": "2"}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with contextlib.ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            pretence = f"import hardware; hardware.pretend_to_be({host!r})"
            own = env | {"RANK": str(rank), "GROUP_RANK": str(rank)}
            nodes.append(stack.enter_context(started(train_after(pretence, ON_CPU), env=own)))
        for node in nodes:
            done = finish(node, status=2 if refused else 0)
            assert ("GLOO_SOCKET_IFNAME" in done.stderr) == refused


@exhaustive
def test_an_interface_that_does_not_exist_is_named(cli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    assert "GLOO_SOCKET_IFNAME" in cli("train", *TWO_RANKS, status=1).err


@exhaustive
def test_without_flock_a_run_killed_on_another_node_frees_its_folder(cli, monkeypatch):
    pretence = "import fcntl, hardware; fcntl.flock = hardware.flock_is_unsupported"
    monkeypatch.setattr(fcntl, "flock", flock_is_unsupported)
    with started(train_after(f"{pretence}; hardware.pretend_to_be('other')", slow(600))) as other:
        wait_for(Path("training").exists)
        assert "in use by a live run" in cli("train", status=2).err
        other.kill()
        other.wait()
    assert "Finished 30 steps" in cli("train").out
