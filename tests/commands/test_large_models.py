"""`train --shapes-only` and `--nodes`, `check` on a large model, fsdp's RAM, and `compare`."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from commands import devicesafe

GIB = 2**30
exhaustive = pytest.mark.exhaustive
ADAM = "optimizer={_target_: torch.optim.AdamW, lr: 0.001}"
SHARDED = [ADAM, "trainer.strategy=fsdp", "trainer.shard=[Block]"]


def tower(width, depth):
    return f"model={{_target_: large.Tower, width: {width}, depth: {depth}}}"


def test_a_rehearsal_on_shapes_alone_leaves_a_real_run_as_it_was(cli):
    cli("train", "trainer.max_steps=5")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    flags = ["--virtual-gpus=1", "--shapes-only", "--memory=40GB", "trainer.max_steps=2"]
    done = cli("train", *flags, ADAM, tower(8192, 2), "--fresh")
    assert "It fits 40.00 GiB" in done.err and "has kept no files" in done.out
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert "It does not fit" in cli("train", *flags, ADAM, tower(8192, 8), status=1).err


@pytest.mark.parametrize("flag", ["--nodes=2", "--memory=1GB", "--shapes-only"])
def test_the_flags_of_a_rehearsal_need_virtual_gpus(cli, flag):
    assert "need --virtual-gpus" in cli("train", flag, status=2).err


@exhaustive
def test_two_nodes_train_as_one_device_does(cli):
    cli("train", "run_dir=one")
    assert "2 node(s)" in cli("train", "run_dir=four", "--virtual-gpus=2", "--nodes=2").out
    one, four = (torch.load(f"{name}/checkpoints/last.ckpt", "cpu") for name in ("one", "four"))
    torch.testing.assert_close(one["state_dict"], four["state_dict"])


@exhaustive
def test_ranks_that_build_no_weights_train_and_resume_as_one_device_does(cli):
    settings = [tower(256, 2), "optimizer.lr=0.001", "optimizer.momentum=0.9", "batch_size=6"]
    cli("train", "run_dir=one", *settings, "trainer.max_steps=6")
    settings += ["run_dir=sharded", *SHARDED[1:]]
    cli("train", *settings, "trainer.devices=3", "trainer.max_steps=3")
    cli("train", *settings, "--virtual-gpus=2", "trainer.max_steps=6")
    one, sharded = (torch.load(f"{n}/checkpoints/last.ckpt", "cpu") for n in ("one", "sharded"))
    torch.testing.assert_close(one["state_dict"], sharded["state_dict"])
    alone, shared = (
        json.loads(cli("evaluate", "sharded/checkpoints/last.ckpt", "--json", *words).out)
        for words in (["trainer.devices=1", "trainer.strategy=auto"], ["trainer.devices=2"])
    )
    assert shared["loss"] == pytest.approx(alone["loss"], rel=1e-5)


@exhaustive
def test_under_fsdp_only_rank_0_holds_the_whole_model(workdir):
    train = shlex.join([sys.executable, "-m", "demo", "train", tower(8192, 8), *SHARDED])
    Path("job.sh").write_text(
        f"set -e\n{train} trainer.max_steps=2\n{train} trainer.max_steps=4 trainer.devices=2\n"
    )
    report = devicesafe("run", "--gpus=4", "--shapes-only", "job.sh")
    assert "Continuing from step 2" in report["out"] and report["findings"] == []
    first, *others = (rank["peak_bytes"] / GIB for rank in report["host_memory"])
    assert first >= 16 and len(others) == 3 and max(others) <= 1  # one of its 16 large weights
    assert max(gpu["peak_bytes"] for gpu in report["memory"][2:]) < 28 * GIB  # of 80 on one GPU
    assert not os.path.exists("run")


def test_a_build_that_needs_its_weights_gets_them():
    from devicesafe.engine.building.weightless import build_weightless

    def build(uses):
        net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
        net[1].weight = net[0].weight
        net.kept = uses(net)
        return net

    net = build_weightless(lambda: build(lambda net: torch.linspace(0, 1, 3).tolist()))
    assert net[0].weight.is_meta and net[1].weight is net[0].weight
    for uses in (
        lambda net: net[0].weight.norm().item(),
        lambda net: net[0].weight.detach().clone(),
        lambda net: torch.randperm(8)[:4].tolist(),
    ):
        assert not build_weightless(lambda uses=uses: build(uses))[0].weight.is_meta


@exhaustive
def test_check_runs_a_large_model_on_shapes_alone(cli):
    assert "ran on shapes alone" in cli("check", tower(4096, 8)).out


@exhaustive
@pytest.mark.parametrize("options", [[], ["--resume"]], ids=["one gpu", "resume"])
@pytest.mark.parametrize(
    "words",
    [[], ["workers=1", "micro_batch_size=2"], [*SHARDED, tower(8, 2)]],
    ids=["ddp", "workers", "fsdp"],
)
def test_compare_finds_nothing_in_the_engine(workdir, words, options):
    train = ["-m", "demo", "train", "trainer.max_steps=12", *words]
    report = devicesafe("compare", "--gpus=2", *options, *train)
    assert report["findings"] == [], report["err"]
    assert report["compared"].startswith("Compared") and "other inputs" not in report["compared"]
    assert not os.path.exists("run")
