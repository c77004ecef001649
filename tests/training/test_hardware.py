"""What clusters and GPUs need from the engine, as far as a CPU shows it. See also tests/cuda/."""

import contextlib
import fcntl
import os
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from hardware import flock_is_unsupported
from rendering import REPO, project
from running import ON_CPU, TWO_RANKS, fault, finish, python, run, slow, started, wait_for

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("workdir")


def train_after(statements, *arguments):
    """The command, in a process that first pretends to be on another machine."""
    script = f"{statements}; from demo.__main__ import main; raise SystemExit(main())"
    return [sys.executable, "-c", script, "train", *arguments]


def ddp_block(settings):
    return f"trainer.strategy={{_target_: lightning.pytorch.strategies.DDPStrategy, {settings}}}"


def test_the_compromised_releases_of_lightning_are_excluded():
    generated = tomllib.loads((project("denoise") / "pyproject.toml").read_text())["project"]
    lines = generated["dependencies"] + (REPO / "requirements-dev.txt").read_text().splitlines()
    ranges = [Requirement(line).specifier for line in lines if line.startswith("lightning")]
    releases = ["2.6.1", "2.6.2", "2.6.3", "2.6.4"]
    assert [list(allowed.filter(releases)) for allowed in ranges] == [["2.6.1", "2.6.4"]] * 2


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
