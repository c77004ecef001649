"""`devicesafe run` as users start it: its status, its output, its report and its processes."""

import json
import os
import re
import signal
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from devicesafe.__main__ import main
from devicesafe.sizes import parse_size
from devicesafe.watching.report import KINDS
from rendering import MANUAL, REPO
from running import finish, python, run, started, wait_for

SCRIPTS = Path(__file__).parents[1] / "scripts"
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(source):
    Path("train.py").write_text(textwrap.dedent(source).lstrip())
    return "train.py"


def command(*arguments):
    return python("run", "--gpus=2", "--report=report.json", *arguments, package="devicesafe")


def report():
    return json.loads(Path("report.json").read_text())


def found():
    return [(finding["kind"], finding["line"]) for finding in report()["findings"]]


def survivors():
    """The live processes that were started in this test's folder."""
    processes = psutil.process_iter(["cwd"])
    return [p for p in processes if p.info["cwd"] == os.getcwd() and p.pid != os.getpid()]


@exhaustive
def test_the_readme_shows_the_real_output_for_a_hang():
    readme = (REPO / "README.md").read_text()
    (shown,) = re.findall(r"```text\n(train\.py:\d+: error .deadlock.*?)```", readme, re.DOTALL)
    done = run(command(*TORCHRUN, script((SCRIPTS / "early_stop.py").read_text())), status=1)
    assert shown in done.stderr
    assert "Traceback" not in done.stderr
    assert list(report()["findings"][0]) == ["severity", "kind", "file", "line", "message", "fix"]
    assert [gpu["gpu"] for gpu in report()["memory"]] == [0, 1]
    assert all(gpu["peak_bytes"] > 0 for gpu in report()["memory"])
    assert survivors() == []


@exhaustive
def test_what_cannot_be_simulated_is_one_line_under_torchrun():
    source = script("import torch\ntorch.cuda.CUDAGraph()")
    done = run(command("--ignore=overlap", *TORCHRUN, source), status=2)
    assert done.stderr == "devicesafe: virtual GPUs cannot simulate CUDA graphs, at train.py:2\n"
    assert found() == []
    assert "CUDA graphs" in report()["not_simulated"]


TRITON = """
    import torch, triton
    DECORATOR
    @triton.jit
    def my_kernel(values, SIZE: triton.language.constexpr):
        pass
    my_kernel[(1,)](torch.ones(8, device="cuda"))
"""
AUTOTUNE = "@triton.autotune([triton.Config({'SIZE': size}) for size in (4, 8)], key=[])"
FLEX = """
    import torch
    from torch.nn.attention.flex_attention import flex_attention
    query = torch.ones(1, 1, 128, 16, device="cuda")
    torch.compile(flex_attention)(query, query, query)
"""
# torch's CPU build comes without Triton, and a machine with GPUs has it.
KERNEL = "the Triton kernel my_kernel" if find_spec("triton") else "Triton"


@exhaustive
@pytest.mark.parametrize(
    ("source", "named"),
    [
        (TRITON.replace("DECORATOR", ""), KERNEL),
        (FLEX, "the Triton kernel of flex_attention"),
        pytest.param(TRITON.replace("DECORATOR", AUTOTUNE), KERNEL),
        pytest.param(
            "import torch, triton\ntriton.runtime.driver.active.get_current_target()",
            "",
        ),
    ],
    ids=["jit", "flex attention", "autotune", "driver"],
)
def test_a_triton_kernel_is_named_in_one_line(source, named):
    (line,) = run(command(script(source)), status=2).stderr.splitlines()
    assert line.startswith(f"devicesafe: virtual GPUs cannot simulate {named}")
    assert found() == []


@exhaustive
def test_a_stray_tensor_in_a_spawned_rank_is_one_finding():
    source = script("""
        import torch
        def work(rank):
            mask = torch.ones(3)
            torch.ones(3, device=rank) * (1 - mask)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    done = run(command("python", source), status=1)
    assert found() == [("device_mix", 3)]
    assert "Traceback" not in done.stderr
    assert survivors() == []


@exhaustive
def test_a_timeout_says_where_the_script_stands_and_ends_its_children():
    source = script("""
        import subprocess, time, torch
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        time.sleep(600)
    """)
    run(command("--timeout=20", source), status=1)
    assert found() == [("timeout", 3)]
    assert survivors() == []


def test_a_full_gpu_raises_cudas_error_and_names_the_lines_that_hold_most():
    source = script("""
        import torch
        assert torch.cuda.mem_get_info() == (2**23, 2**23)
        try:
            torch.zeros(2**40, device="cuda")
        except torch.cuda.OutOfMemoryError:
            print("caught")
        table = torch.ones(5 * 2**18, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        parts = [table[: 2**18] + 1 for _ in range(9)]
    """)
    done = run(command("--memory", "8MB", source), status=1)
    assert done.stdout == "caught\n"
    assert found() == [("out_of_memory", 7)]
    assert re.search(r"5.00 MiB  train.py:7.*\n.*4.00 MiB  train.py:9", done.stderr)
    assert [(gpu["gpu"], gpu["peak_bytes"]) for gpu in report()["memory"]] == [(0, 2**23)]


GROWS = """
    import sys, torch
    weight = torch.nn.Parameter(torch.ones(500, device="cuda"))
    optimizer, kept = torch.optim.SGD([weight], lr=0.1), []
    for _ in range(9):
        kept.append(weight * 2)COMMENT
        kept[-1].sum().backward()
        optimizer.step()
    sys.exit(7)
"""


@exhaustive
@pytest.mark.parametrize(
    ("flags", "comment", "findings"),
    [
        ([], "  # devicesafe: ignore[overlap]", [("memory_growth", 5)]),
        (["--ignore", "padding,memory_growth"], "", []),
        pytest.param([], "  # devicesafe: ignore[overlap, memory_growth]", []),
    ],
)
def test_a_warning_keeps_the_scripts_status_and_can_be_silenced(flags, comment, findings):
    run(command(*flags, script(GROWS.replace("COMMENT", comment))), status=7)
    assert found() == findings


@exhaustive
def test_a_rank_that_torchrun_restarts_is_no_error():
    source = script("""
        import os, torch, torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        shape = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", **shape)
        assert (attempt, dist.get_rank()) != ("0", 1)
        dist.barrier()
    """)
    run(command(*TORCHRUN, "--max-restarts=1", source))
    assert found() == []


@exhaustive
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 5), (signal.SIGKILL, -9)])
def test_a_signal_reaches_the_script_and_a_kill_leaves_nothing(number, status):
    source = script("""
        import signal, sys, time, torch
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        open("ready", "w").close()
        time.sleep(600)
    """)
    with started(command(source)) as process:
        wait_for(Path("ready").exists)
        process.send_signal(number)
        finish(process, status)
    wait_for(lambda: not survivors(), seconds=10)


@exhaustive
def test_spawned_ranks_may_meet_at_exit_and_a_child_may_fail():
    source = script("""
        import atexit, os, subprocess, sys, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            atexit.register(dist.barrier) if rank else dist.barrier()
        if __name__ == "__main__":
            too_large = "import torch; torch.ones(2**20).cuda()"
            assert subprocess.run([sys.executable, "-c", too_large]).returncode == 1
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    run(command("--memory=1MB", source))
    assert found() == []


@exhaustive
def test_a_watching_process_that_is_itself_a_stuck_rank_gets_an_exception():
    source = script("""
        import os, torch, torch.distributed as dist
        from devicesafe import watch
        def work(rank):
            dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            groups = [dist.new_group(), dist.new_group()]
            dist.all_reduce(torch.ones(1, device=rank), group=groups[rank])
        if __name__ == "__main__":
            try:
                with watch(2) as report:
                    context = torch.multiprocessing.get_context("spawn")
                    context.Process(target=work, args=[1]).start()
                    work(0)
            except dist.DistError:
                print(report.errors[0].kind)
    """)
    assert run([sys.executable, source], timeout=120).stdout == "deadlock\n"


@exhaustive
def test_a_report_is_written_after_an_abort():
    run(command(script("import os, torch\ntorch.ones(1).cuda()\nos.abort()")), status=134)
    assert found() == []


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "name a script"),
        (["missing.py"], "no such file: missing.py"),
        (["-m", "torch.missing"], "cannot find a module named torch.missing"),
        (["python", "-u", "-I", "train.py"], "without virtual GPUs"),
        (["--memory=24", "train.py"], "such as 24GB"),
        (["--timeout=0", "train.py"], "positive"),
        (["--gpus=0", "train.py"], "1 or more"),
        (["--ignore=overlapp", "train.py"], "unknown kind of finding: overlapp"),
        (["--report=train.py", "train.py"], "would overwrite"),
        (["--report=.", "train.py"], "cannot write the report"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(capsys, arguments, problem):
    script("open('ran', 'w')")
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("size", "in_bytes"),
    [
        ("24GB", 24 * 2**30),
        ("24 GiB", 24 * 2**30),
        ("24g", 24 * 2**30),
        ("0.5GB", 2**29),
        ("512MB", 2**29),
        ("100B", 100),
        (4096, 4096),
    ],
)
def test_spellings_of_a_memory_size(size, in_bytes):
    assert parse_size(size) == in_bytes


@exhaustive
def test_the_detectors_memory_does_not_grow_with_the_steps(tmp_path):
    growth = run([sys.executable, SCRIPTS / "long_run.py", tmp_path]).stdout.split()
    assert len(growth) == 3
    assert max(map(int, growth)) < 300 * 24  # bytes; keeping one float per step would exceed it


@pytest.mark.parametrize("name", ["check", "run"])
def test_each_command_has_help(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: devicesafe {name}")


def test_every_kind_is_documented():
    names = ("scripts.md", "checker.md", "silent-faults.md")
    pages = "".join((MANUAL / name).read_text() for name in names)
    assert [kind for kind in KINDS if f"`{kind}`" not in pages] == []


@exhaustive
def test_the_pytest_marker():
    Path("test_marked.py").write_text((SCRIPTS / "marked_tests.py").read_text())
    options = ["--strict-markers", "-rA", "test_marked.py"]
    printed = run(python(*options, package="pytest"), status=1).stdout
    outcomes = re.findall(r"^(PASSED|FAILED|ERROR) \S+::test_(\w+)", printed, re.MULTILINE)
    assert sorted(outcomes) == [
        ("FAILED", "hang"),
        ("FAILED", "plain_failure"),
        ("FAILED", "stray_tensor"),
        ("PASSED", "fixture_and_memory"),
        ("PASSED", "unmarked"),
    ]
    for text in ("error [deadlock]", "error [device_mix]", "assert 2 == 3", "cannot simulate CUDA"):
        assert text in printed
