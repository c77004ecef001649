"""Device meshes, FSDP, tensor parallelism and pipelines, on virtual GPUs."""

import json
from pathlib import Path

import pytest

from running import HARD, assert_same_weights, fault, python, run, summary

SCRIPTS = Path(__file__).parents[1] / "scripts"
VIRTUAL_FSDP = ["--virtual-gpus=2", "trainer.strategy=fsdp", "trainer.shard=[Linear]"]
exhaustive = pytest.mark.exhaustive


def rehearse(ranks, script, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", SCRIPTS / script, *arguments]
    done = run(python("run", "--gpus", ranks, *command, package="devicesafe"))
    assert "0 errors, 0 warnings" in done.stderr, done.stderr
    return done.stdout


@exhaustive
@pytest.mark.parametrize(
    ("ranks", "bound"),
    [(2, False), (2, True), (4, True)],
)
def test_each_way_of_sharding_gives_the_cpus_result(workdir, monkeypatch, ranks, bound):
    if bound:
        monkeypatch.setenv("BIND", "1")
    checks = (SCRIPTS / "sharding.py").read_text().count("@check")
    assert rehearse(ranks, "sharding.py").count(" passed ") == ranks * checks


@exhaustive
@pytest.mark.parametrize(("data", "tensor"), [(2, 1), (2, 2)])
def test_lightnings_model_parallel_strategy(workdir, data, tensor):
    printed = rehearse(data * tensor, "lightning_model_parallel.py", data, tensor)
    for rank in range(data * tensor):
        assert f"rank {rank} on cuda:{rank}" in printed


@exhaustive
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_engine_stops_resumes_and_evaluates(cli, precision):
    settings = [*VIRTUAL_FSDP, f"trainer.precision={precision}"]
    cli("train", *HARD, *settings, "run_dir=whole")
    cli("train", *HARD, *settings, fault("SIGTERM", 8, rank=1), status=143)
    assert "Continuing from step" in cli("train", *HARD, *settings).out
    assert_same_weights("run", "whole")
    scores = cli("evaluate", "run/checkpoints/last.ckpt", "--json", *settings).out
    assert json.loads(scores) == pytest.approx(summary()["val"], rel=1e-5)
