"""`devicesafe compare` finds what depends on the GPU count or on a kill, and nothing else."""

import os
from pathlib import Path

import pytest

from commands import devicesafe, kinds, line_of, script, torchrun
from rendering import REPO
from running import free_port

SCRIPTS = Path(__file__).with_name("scripts")
LOOP = SCRIPTS / "loop.py"
exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def slow(*values):
    return pytest.param(*values, marks=exhaustive)


def compare(file, words, *options, status=0, gpus=2):
    command = [*torchrun(gpus), file, "{out}", *words.split()]
    return devicesafe("compare", f"--gpus={gpus}", *options, *command, status=status)


def assert_found(report, expected, fault, words):
    finding = report["findings"][-1]
    assert kinds(report)[-1] == expected, report["err"]
    assert fault in line_of(finding).partition("#")[2].split()
    assert words in finding["message"]


@pytest.mark.parametrize(
    "habits",
    [
        "amp accumulates workers noise sync_batchnorm",
        *map(slow, ["", "accumulates_to_16 unseeded", "stream clock_seed", "zero global_batch"]),
        *map(slow, ["by_hand length_by_hand", "fsdp1", "fsdp1 original", "fsdp2"]),
    ],
)
def test_a_correct_loop_gets_no_finding(habits):
    report = compare(LOOP, habits)
    assert report["findings"] == []
    steps = 6 if "accumulates" in habits else 12
    assert report["compared"].startswith(f"Compared {steps} step(s) and 3 logged number(s) on 2")
    assert "other inputs" not in report["compared"]


@pytest.mark.parametrize(
    ("words", "expected", "message"),
    [
        ("one_in_1000", "error different_loss", "In step 1,"),
        ("uneven_means", "error different_score", "After step 4, `val`"),
        slow("summed", "error different_loss", "exactly 1/2 as much"),
        slow("sum_by_batch", "warning different_loss", "can be meant"),
        slow("sums_gradients", "error different_gradient", "exactly 2 times as much"),
        slow("shard_norm fsdp1", "error different_gradient", "equal after the backward pass"),
        slow("scaled_rate", "warning different_rate", "exactly 2 times as much"),
        slow("fast", "error different_rate", "stepped 2 times as often"),
        slow("short_schedule global_batch", "error different_rate", "exactly 2 times as fast"),
        slow("short_schedule", "warning different_rate", "can be meant"),
        slow("local_score", "error different_score", "on 2 GPUs"),
        slow("padded", "warning different_score", "padding"),
    ],
)
def test_what_depends_on_the_gpu_count_is_found(words, expected, message):
    report = compare(LOOP, words, status=int(expected.startswith("error")))
    assert_found(report, expected, words.split()[0], message)


@exhaustive
def test_rounding_does_not_pile_up_on_four_gpus(monkeypatch):
    monkeypatch.setenv("EPOCHS", "50")
    report = compare(LOOP, "noise", gpus=4)
    assert report["findings"] == [] and report["compared"].startswith("Compared 100 step")


@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        ("no_optimizer", "error different_update", "In step 5"),
        slow("no_weights", "error different_weights", "Before step 5"),
        slow("no_scheduler", "error different_rate", "In step 6"),
        slow("stays_frozen", "error different_update", "the tensors that train"),
        slow("repeats_epoch", "error different_samples", "the samples of step 1 again"),
    ],
)
def test_what_a_resume_loses_is_found(fault, expected, message):
    assert_found(compare(LOOP, f"saves {fault}", "--resume", status=1), expected, fault, message)


@exhaustive
def test_a_resume_that_needs_an_argument():
    report = compare(LOOP, "saves needs_flag", "--resume", status=2)
    assert "--resume-args" in report["not_simulated"]
    report = compare(LOOP, "saves needs_flag workers amp", "--resume-args=--resume")
    assert report["findings"] == []
    assert report["compared"].startswith("Compared 8 step(s)") and "step 4." in report["compared"]


@exhaustive
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_spawned_ranks_on_a_fixed_port_leave_the_users_files(monkeypatch, options):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    os.mkdir("mine")
    Path("mine/last.pt.tmp").write_text("real")
    report = devicesafe("compare", "--gpus=2", *options, LOOP, "mine", "saves")
    assert report["findings"] == [] and report["compared"].startswith("Compared")
    assert {file.name: file.read_text() for file in Path("mine").iterdir()} == {
        "last.pt.tmp": "real"
    }


START = """
    import os, torch, torch.distributed as dist
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)).cuda()
"""
WITHOUT_LOADER = f"""{START}
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    torch.manual_seed(rank)
    model(torch.randn(4, 4).cuda()).square().mean().backward()
    optimizer.step()
"""
TENSOR_PARALLEL = f"""{START}
    from torch.distributed.tensor.parallel import *
    mesh = torch.distributed.init_device_mesh("cuda", (dist.get_world_size(),))
    parallelize_module(net, mesh, {{"0": ColwiseParallel(), "1": RowwiseParallel()}})
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(8, 4), 4):
        net(x.cuda()).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (WITHOUT_LOADER, [], "bypasses a DataLoader"),
        slow(TENSOR_PARALLEL, [], "tensor parallelism"),
        slow(START, [], "no step"),
        slow(WITHOUT_LOADER, ["--resume"], "no checkpoint"),
        slow(
            f"{START}    assert dist.get_world_size() == 2{WITHOUT_LOADER[len(START) - 1 :]}",
            [],
            "on one GPU has failed",
        ),
    ],
    ids=["no loader", "tensor parallel", "no step", "no checkpoint", "needs two"],
)
def test_runs_that_cannot_be_compared_say_why(source, options, reason):
    report = compare(script(source), "", *options, status=2)
    assert reason in report["not_simulated"] and "compared" not in report


@exhaustive
def test_the_readme_shows_the_real_output_for_a_silent_fault():
    readme = (REPO / "README.md").read_text()
    report = compare(script((SCRIPTS / "token_loss.py").read_text()), "", status=1)
    assert report["err"][report["err"].index("train.py:") :].partition("\n\n")[0] in readme


LIBRARIES = ["lightning", "accelerate", "transformers"]


def library_script(name):
    for package in (name, *(["peft"] if name == "transformers" else [])):
        pytest.importorskip(package, reason="make test-recipes installs it")
    return SCRIPTS / f"with_{name}.py"


@exhaustive
@pytest.mark.parametrize("options", [[], ["--resume"]], ids=["one gpu", "resume"])
@pytest.mark.parametrize(
    "words", [*LIBRARIES, "lightning fsdp", "transformers masks_tokens", "transformers lora"]
)
def test_a_librarys_correct_script_gets_no_finding(words, options):
    report = compare(library_script(words.split()[0]), words, *options)
    assert report["findings"] == [], report["err"]
    assert report["compared"].startswith("Compared") and "other inputs" not in report["compared"]


@exhaustive
def test_lightning_may_start_its_own_ranks():
    report = devicesafe("compare", "--gpus=2", library_script("lightning"), "{out}")
    assert report["findings"] == [] and report["compared"].startswith("Compared 9 step")


@exhaustive
@pytest.mark.parametrize(
    ("library", "fault", "expected"),
    [
        ("lightning", "local", "error different_score"),
        ("accelerate", "fast", "error different_rate"),
        ("transformers", "own_tokens", "error different_loss"),
    ],
)
def test_a_fault_under_a_library_is_found(library, fault, expected):
    assert_found(compare(library_script(library), fault, status=1), expected, fault, "on 2 GPUs")


@exhaustive
@pytest.mark.parametrize(
    ("library", "faulty", "advice", "following_it"),
    [
        ("lightning", "same_seed", "on_train_start", "own_seed"),
        ("lightning", "odd own_seed", "use_distributed_sampler=False", "odd own_seed own_samplers"),
        ("accelerate", "same_seed", "device_specific=True", ""),
        ("accelerate", "split_twice", "Remove the DistributedSampler", ""),
        ("transformers", "same_seed one_length", "on_train_begin", "own_seed one_length"),
        ("transformers", "reentrant lora own_seed", '"use_reentrant": False', "lora own_seed"),
        ("transformers", "reads_wrapper own_seed", 'getattr(model, "module", model)', "own_seed"),
    ],
)
def test_the_advice_of_run_works_when_it_is_followed(library, faulty, advice, following_it):
    command, fault = ["--gpus=2", *torchrun(), library_script(library)], faulty.split()[0]
    for name in ("faulty", "mended"):
        os.mkdir(name)
    status = int(fault in ("reentrant", "reads_wrapper"))
    report = devicesafe("run", *command, "faulty", *faulty.split(), status=status)
    (finding,) = [each for each in report["findings"] if advice in each["fix"]]
    assert fault in line_of(finding).partition("#")[2].split()
    assert devicesafe("run", *command, "mended", *following_it.split())["findings"] == []
