"""The generated project on torch's CUDA code. Values mean nothing here, so none is compared."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import batch_level
from hardware import Deep, OneLargeLayer
from rendering import SLUGS, own_config, render
from running import checkpoint, python, run, summary

pytestmark = pytest.mark.usefixtures("workdir")
SMALL = ["trainer.max_steps=4", "data.train.crop=16", "data.val.crop=16"]
SETUP = "trainer.callbacks.setup={_target_: hardware.NotesSetup}"
OLD_DRIVER, OLD_CARD = {"NULL_DRIVER_VERSION": "12040"}, {"NULL_CAPABILITY": "61"}


@pytest.fixture
def env(null_gpus):
    return null_gpus | {"NULL_GPUS": "2", "NULL_FINITE_ON_CPU": "1"}


@pytest.fixture
def train(env):
    """Runs the command. The split probe is off, as it compares computed values."""

    def command(*arguments, status=0, package="demo", **variables):
        arguments = python("train", "check.skip=[split]", *arguments, package=package)
        merged = {name: text for name, text in (env | variables).items() if text is not None}
        return run(arguments, status, env=merged)

    return command


def stop_at(step):
    return f"trainer.callbacks.stop={{_target_: mine.Terminate, step: {step}}}"


def setup(rank=0):
    return json.loads(Path(f"setup-{rank}.json").read_text())


@pytest.mark.parametrize(
    ("strategy", "precision", "task"),
    [
        ("single", "16-mixed", "segment"),
        ("dp", "16-mixed", "frames"),
        ("ddp", "16-mixed", "denoise"),
        ("fsdp", "bf16-mixed", "segment"),
    ],
)
def test_a_run_stops_and_resumes_without_a_warning(train, strategy, precision, task):
    settings = [*own_config(task), *SMALL, "run_dir=run", "workers=1"]
    settings += [f"trainer.strategy={strategy}", f"trainer.precision={precision}"]
    devices = 1 if strategy == "single" else 2

    stopped = train(*settings, stop_at(2), status=143, package=SLUGS[task])
    assert f"strategy {strategy}, 1 node(s), {devices} cuda device(s)" in stopped.stdout
    assert stopped.stderr == "Stopped and saved at step 2. Run the same command to continue.\n"
    assert checkpoint()["optimizer_states"][0]["state"]

    resumed = train(*settings, package=SLUGS[task])
    assert "Continuing from step 2" in resumed.stdout
    assert resumed.stderr == ""
    assert (summary()["steps"], summary()["devices"]) == (4, devices)


@pytest.mark.parametrize(
    ("strategy", "precision"), [("dp", "16-mixed"), ("ddp", "16-mixed"), ("fsdp", "bf16-mixed")]
)
def test_batchnorm_over_all_devices(train, strategy, precision):
    way = [f"trainer.strategy={strategy}", f"trainer.precision={precision}"]
    assert train(*batch_level.settings("batchnorm"), *way).stderr == ""
    assert (summary()["steps"], summary()["devices"]) == (batch_level.STEPS, 2)


def test_evaluate_and_predict(train, env):
    train(*own_config("denoise"), *SMALL, "run_dir=run", "trainer.devices=1")
    best, pictures = "run/checkpoints/best.ckpt", checkpoint()["config"]["data"]["val"]["root"]
    scored = run(python("evaluate", best, "--json"), env=env)
    assert (json.loads(scored.stdout)["samples"], scored.stderr) == (2, "")
    assert run(python("predict", best, pictures, "--out=out"), env=env).stderr == ""
    assert len(list(Path("out").iterdir())) == 2


@pytest.mark.parametrize(("machine", "reason"), [(OLD_DRIVER, "driver"), (OLD_CARD, "6.1")])
def test_gpus_that_torch_cannot_use(train, machine, reason):
    done = train("trainer.max_steps=2", **machine)
    assert "1 cpu device" in done.stdout
    (warning,) = done.stderr.splitlines()
    assert reason in warning and "CPU" in warning

    (error,) = train("trainer.accelerator=cuda", status=2, **machine).stderr.splitlines()
    assert reason in error


def test_the_cpu_can_be_chosen_beside_an_old_driver(train):
    done = train("trainer.max_steps=2", "trainer.accelerator=cpu", **OLD_DRIVER)
    assert "Finished 2 steps" in done.stdout


def test_one_old_card_among_good_ones(train):
    (error,) = train(status=2, NULL_CAPABILITY="86,61").stderr.splitlines()
    assert "cuda:1" in error and "CUDA_VISIBLE_DEVICES" in error
    assert "1 cuda device" in train("trainer.devices=1", NULL_CAPABILITY="86,61").stdout


@pytest.mark.parametrize("strategy", ["single", "dp", "ddp"])
def test_an_op_without_a_deterministic_kernel_is_named(train, strategy):
    settings = ["model={_target_: hardware.Pooling}", f"trainer.strategy={strategy}"]
    (error,) = train(*settings, "trainer.deterministic=true", status=2).stderr.splitlines()
    assert "adaptive_avg_pool2d_backward" in error and "trainer.deterministic=warn" in error


def test_deterministic_warn_trains_on(train):
    settings = ["model={_target_: hardware.Pooling}", "trainer.devices=1"]
    done = train(*settings, "trainer.deterministic=warn")
    assert done.stderr.count("does not have a deterministic implementation") == 1
    assert summary()["steps"] == 30


@pytest.mark.parametrize("task", SLUGS)
def test_every_example_has_deterministic_kernels(train, task):
    settings = [*own_config(task), *SMALL, "trainer.devices=1", "trainer.deterministic=true"]
    assert "Finished 4 steps" in train(*settings, package=SLUGS[task]).stdout


@pytest.mark.parametrize("split", ["micro_batch_size=null", "micro_batch_size=2"])
def test_each_dp_replica_has_a_seed_of_its_own(train, split):
    settings = ["model={_target_: hardware.NotesSeeds}", "trainer.strategy=dp", split]
    train(*settings, "trainer.accumulate_grad_batches=2", "trainer.max_steps=3")
    devices, seeds = zip(*map(str.split, Path("seeds").read_text().splitlines()), strict=True)
    assert set(devices) == {"cuda:0", "cuda:1"}
    assert len(seeds) == len(set(seeds)) == 3 * 2 * 2


def test_a_strategy_block_chooses_the_backend(train):
    block = "{_target_: lightning.pytorch.strategies.DDPStrategy, process_group_backend: gloo}"
    assert train(f"trainer.strategy={block}", "trainer.max_steps=1", SETUP).stderr == ""
    assert setup()["backend"] == "gloo"


FSDP = ["trainer.strategy=fsdp", "optimizer={_target_: torch.optim.Adam}", "trainer.max_steps=1"]
CACHING = {"PYTORCH_NO_CUDA_MEMORY_CACHING": None}  # without it, the allocator counts nothing
PEAK = "metrics.peak={_target_: hardware.notes_peak, _partial_: true}"


def size_of(network):
    return sum(weight.nbytes for weight in network().parameters())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("network", "layers"), [(Deep, "Linear"), (OneLargeLayer, "[]")])
def test_fsdp_puts_only_shards_on_a_gpu_and_gathers_them_on_rank_0(train, network, layers):
    settings = [*FSDP, f"model={{_target_: hardware.{network.__name__}}}", SETUP, PEAK]
    settings += [f"trainer.shard={layers}", "check.skip=[]"]
    weights = size_of(network)
    train(*settings, **CACHING)
    for rank in (0, 1):
        assert 0.49 * weights < setup(rank)["peak_bytes"] < 0.7 * weights
    assert setup(rank=0)["saved_bytes"] >= 3 * weights  # with Adam's two moments
    assert setup(rank=1)["saved_bytes"] < 1000

    train(*settings, "trainer.max_steps=2", **CACHING)
    for rank in (0, 1):  # half of the weights, and half of each moment
        assert 1.49 * weights < setup(rank)["peak_bytes"] < 1.75 * weights


def test_evaluate_shards_under_fsdp(train, env):
    wide = "model={_target_: hardware.Deep, width: 2048}"
    train(wide, "trainer.max_steps=1", "trainer.devices=1", "val_batch_size=4")  # for both ranks
    sharding = ["trainer.strategy=fsdp", "trainer.shard=Linear"]
    caching = {name: text for name, text in env.items() if name not in CACHING}
    run(python("evaluate", "run/checkpoints/last.ckpt", *sharding, PEAK), env=caching)
    for rank in (0, 1):  # its shards, the layers that are gathered, and cuBLAS's workspace
        assert int(Path(f"peak-{rank}").read_text()) < 0.85 * size_of(lambda: Deep(2048))


@pytest.mark.parametrize("tf32", ["null", "false"])
def test_code_may_set_fp32_precision(train, tf32):
    model = "model={_target_: hardware.SetsPrecision}"
    done = train(model, f"trainer.tf32={tf32}", "trainer.devices=1", "trainer.max_steps=1")
    assert done.stderr == ""


@pytest.mark.parametrize("devices", [1, 2])
def test_16_mixed_gets_past_a_step_without_gradients(train, devices):
    settings = ["loss={_target_: hardware.NothingToLearn}", "trainer.precision=16-mixed"]
    train(*settings, f"trainer.devices={devices}", "trainer.max_steps=3")
    assert summary()["steps"] == 3


MOVED_PROGRAM = """
import pytest, torch
from torch.export.passes import move_to_device_pass

x = torch.ones(3, 4, device="cuda:1")
with pytest.raises(RuntimeError, match="same device"):
    torch.export.load("net.pt2").module().to(x.device)(x)
program = move_to_device_pass(torch.export.load("net.pt2"), "cuda:1")
assert program.module()(x).device == x.device
"""


def test_an_exported_program_moves_to_a_gpu(train, env):
    train("model={_target_: hardware.MakesATensor}", "trainer.devices=1", "trainer.max_steps=1")
    run(python("export", "run/checkpoints/last.ckpt", "--out=net.pt2"), env=env)
    run([sys.executable, "-c", MOVED_PROGRAM], env=env)


FLASH = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.use_deterministic_algorithms(True, warn_only={})
x = torch.ones(1, 1, 8, 8, device="cuda", dtype=torch.float16, requires_grad=True)
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
import os; os._exit(0)  # autograd's thread can abort an interpreter that exits right after backward
"""


@pytest.mark.parametrize("only_warns", [False, True])
def test_flash_attention_is_deterministic_only_if_that_is_required(env, only_warns):
    done = run([sys.executable, "-c", FLASH.format(only_warns)], env=env)
    assert ("non-deterministic algorithm" in done.stderr) == only_warns


def own_tests(folder, env, selection):
    """Runs a project's tests, and returns their summary lines. Their folders go to own-tests/."""
    for name in ("configs/default.yaml", "tests/smoke.yaml"):
        with (folder / name).open("a") as config:
            config.write("check: {skip: [split]}\n")  # the trial runs compare computed values
    env = env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{folder / 'src'}", "COLUMNS": "200"}
    options = ["-rA", "--tb=line", "-k", selection, f"--basetemp={Path.cwd() / 'own-tests'}"]
    command = python(*options, package="pytest")
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return re.findall(r"^(?:PASSED|FAILED|ERROR) .*", done.stdout, re.M)


@pytest.mark.parametrize(
    ("task", "selection"),
    [("denoise", ""), ("frames", "stopped or frames"), ("segment", "stopped or segment")],
)
def test_the_projects_own_tests_fail_only_on_values(tmp_path, env, task, selection):
    results = own_tests(render(tmp_path, task=task), env, selection)
    assert any(re.match("PASSED .*test_a_stopped_run", line) for line in results), results
    assert not list(Path("own-tests").glob("*/uninterrupted_on_cpu"))
    loss_does_not_fall = r"FAILED .*test_gradient_loss_trains.* - assert 0.0 < \(0.8 \* 0.0\)"
    assert all(re.match(f"PASSED|{loss_does_not_fall}", line) for line in results), results


def test_the_projects_resume_test_takes_a_nondeterministic_model_to_the_cpu(tmp_path, env):
    folder = render(tmp_path)
    unet = folder / "src/my_experiment/models/unet.py"
    pooling = "nn.AdaptiveAvgPool2d((None, None))"
    unet.write_text(unet.read_text().replace("nn.ReLU(inplace=True)", pooling))
    (result,) = own_tests(folder, env, "stopped")
    assert result.startswith("PASSED")
    assert list(Path("own-tests").glob("*/uninterrupted_on_cpu"))
