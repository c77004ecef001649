"""`run --shapes-only`, its report, `--nodes`, and ranks that are forked."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import pytest

from commands import devicesafe, kinds, line_of, script, torchrun
from pages import code
from rendering import REPO

SCRIPTS = Path(__file__).parents[1] / "scripts"
GIB = 2**30
exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.usefixtures("in_empty_folder")
START = """
    import os, socket, sys, tempfile, torch, torch.distributed as dist
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank if "global" in sys.argv else local_rank)  # the device
    dist.init_process_group("nccl")
"""
LARGE_JOB = f"""{START}
    net = torch.nn.Sequential(*[torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(4)]).cuda()
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for step in range(3):
        loss = model(torch.randn(2**14, 2**14, device="cuda")).mean()
        loss.backward()
        optimizer.step()
        if loss < 0.5 or ("hangs" in sys.argv and rank == step == 1):  # the branch
            break
    assert "checks" not in sys.argv or loss > 2
    if rank == 0:
        os.makedirs("new")
        for name in ("best.pt", "new/last.pt"):
            torch.save(net.state_dict(), name)
        os.remove("older.pt")
"""


def test_a_job_larger_than_the_ram_gets_its_report_and_leaves_the_real_weights():
    for name in ("best.pt", "older.pt"):
        Path(name).write_text("real")
    options = ["--gpus=2", "--memory=40GB", "--shapes-only"]
    report = devicesafe("run", *options, *torchrun(), script(LARGE_JOB))
    assert (report["findings"], report["fits"]) == ([], True)
    for gpu in report["memory"]:
        assert [gpu[key] / GIB for key in ("weights", "gradients", "optimizer_state")] == [4, 4, 8]
        assert gpu["other"] >= 4 * GIB  # DDP's buckets
        assert gpu["activations"] >= 4 * GIB
        assert {"optimizer.step()"} < {line_of(each).strip() for each in gpu["lines"]}
    assert [each["by_collective"]["all_reduce"] for each in report["communication"]] == [
        4 * GIB
    ] * 2
    assert [(line_of(each).split("# ")[-1], each["value"]) for each in report["assumed"]] == [
        ("the branch", "False")
    ]
    assert "diverged" in report["not_checked"] and "It fits 40.00 GiB" in report["err"]
    assert sorted(os.listdir()) == ["best.pt", "older.pt", "report.json", "train.py"]
    assert Path("best.pt").read_text() == "real"


@exhaustive
def test_a_full_gpu_and_a_hang_are_found_and_a_failed_check_of_a_value_is_no_bug():
    command = ["--gpus=2", "--shapes-only", *torchrun(), script(LARGE_JOB)]
    report = devicesafe("run", "--memory=16GB", *command, status=1)
    assert (kinds(report), report["fits"]) == (["error out_of_memory"], False)
    assert kinds(devicesafe("run", *command, "hangs", status=1)) == ["error deadlock"]
    report = devicesafe("run", *command, "checks", status=2)
    assert report["findings"] == [] and "missing value" in report["not_simulated"]


@exhaustive
@pytest.mark.parametrize("how", ["", "autocast", "checkpointing", "autocast checkpointing"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("network", ["transformer", "convolutions"])
def test_the_peak_is_that_of_a_run_with_values(network, strategy, how):
    command = ["--gpus=2", *torchrun(), SCRIPTS / "peaks.py", f"{network} {strategy} {how}"]
    real, shaped = (devicesafe("run", *flag, *command) for flag in ([], ["--shapes-only"]))
    for one, other in zip(real["memory"], shaped["memory"], strict=True):
        print("ratio", other["peak_bytes"] / one["peak_bytes"])
        assert other["peak_bytes"] == pytest.approx(one["peak_bytes"], rel=0.02)
    assert real["communication"] == shaped["communication"]


NODES = f"""{START}
    file = os.path.join(tempfile.gettempdir(), "index")
    if (rank if "file" in sys.argv else local_rank) == 0:
        torch.save(torch.arange(16.0), file)  # the file
    dist.barrier()
    assert rank < 2 or socket.gethostbyname(socket.gethostname()) == "127.0.0.1"
    facts = rank, local_rank, torch.cuda.device_count(), socket.gethostname(), file
    os.write(1, " ".join(map(str, facts)).encode() + b"\\n")
    data = torch.load(file)[:, None]
    own = local_rank if "sampler" in sys.argv else rank
    sampler = torch.utils.data.DistributedSampler(data, rank=own)  # the sampler
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    for x in torch.utils.data.DataLoader(data, 2, sampler=sampler):
        model(x.cuda()).sum().backward()
"""


def test_each_node_has_its_own_gpus_host_name_and_temp_folder():
    report = devicesafe("run", "--nodes=2", "--gpus=2", *torchrun(), script(NODES))
    rows = sorted(line.split() for line in report["out"].splitlines())
    assert [row[:3] for row in rows] == [[str(rank), str(rank % 2), "2"] for rank in range(4)]
    for column in (3, 4):
        assert rows[0][column] == rows[1][column] != rows[2][column] == rows[3][column]
    assert [(gpu["gpu"], gpu["node"]) for gpu in report["memory"]] == [
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 1),
    ]
    assert report["findings"] == []


@pytest.mark.parametrize(
    ("fault", "status", "line", "cause"),
    [
        pytest.param("global", 1, "the device", "its global rank", marks=exhaustive),
        pytest.param("sampler", 0, "the sampler", "given the local rank", marks=exhaustive),
        ("file", 1, "the file", "local disk of node 0"),
    ],
)
def test_a_fault_that_needs_two_nodes_is_found_with_its_cause(fault, status, line, cause):
    command = ["--nodes=2", "--gpus=1", *torchrun(1), script(NODES), fault]
    (finding,) = devicesafe("run", *command, status=status)["findings"]
    assert line in line_of(finding) and cause in finding["message"]


@exhaustive
@pytest.mark.parametrize(
    ("launcher", "reason"), [([], "needs torchrun"), (["torchrun", "--nnodes=3"], "contradicts")]
)
def test_nodes_that_would_not_be_used_are_refused(launcher, reason):
    report = devicesafe("run", "--nodes=2", *launcher, script("import torch"), status=2)
    assert reason in report["not_simulated"]


FORKED = """
    import atexit, gzip, os, random, sys, threading, time, numpy, torch
    name = os.environ["RANK"]
    plain, packed = open(name + ".txt", "w"), gzip.open(name + ".gz", "wt")
    for file in (plain, packed):
        print(torch.rand(1).item(), torch.rand(1, device="cuda").item(), random.random(),
              numpy.random.rand(), file=file)
    atexit.register(lambda: open(name + ".exit", "w").close())
    threading.Thread(target=lambda: time.sleep(0.3) or open(name + ".thread", "w").close()).start()
    assert (__name__, sys.argv, sys.path[0]) == ("__main__", ["train.py", "-x"], os.getcwd())
    assert sys.modules["__main__"].name == name and torch.get_num_threads() == 1
    if not (child := os.fork()):
        os.close(1), os.close(2), time.sleep(60), os._exit(0)
    open(name + ".child", "w").write(str(child))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its ranks")
def test_a_forked_rank_is_like_a_new_interpreter_and_its_own_fork_ends_with_the_run():
    devicesafe("run", "--gpus=2", *torchrun(), script(FORKED), "-x")
    draws = [Path(f"{rank}.txt").read_text().split() for rank in "01"]
    assert len({*draws[0], *draws[1]}) == 8
    for rank in "01":
        assert len(gzip.decompress(Path(f"{rank}.gz").read_bytes()).split()) == 4
        assert Path(f"{rank}.exit").exists() and Path(f"{rank}.thread").exists()
        state = Path("/proc", Path(f"{rank}.child").read_text(), "stat")
        assert not state.exists() or state.read_text().rpartition(")")[2].split()[0] == "Z"


@exhaustive
def test_ranks_that_go_through_a_set_do_so_in_their_own_orders():
    source = f"""{START}
    for name in set("abcdefghijklmnopqrstuvwxyz"):
        dist.all_reduce(torch.ones(ord(name), device="cuda"))
    """
    report = devicesafe("run", "--gpus=2", *torchrun(), script(source), status=1)
    assert kinds(report) == ["error collective_mismatch"]


@exhaustive
def test_the_readme_shows_the_real_report_on_a_7b_llama():
    pytest.importorskip("transformers", reason="make test-recipes installs it")
    shutil.copy(REPO / "benchmarks/llama_fsdp.py", ".")
    options = ["--gpus=8", "--memory=80GB", "--shapes-only"]
    report = devicesafe("run", *options, *torchrun(8), "llama_fsdp.py")
    assert code(REPO / "README.md", "text")[-1] in report["err"]
