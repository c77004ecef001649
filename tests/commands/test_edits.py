"""Running again after an edit to the code, to a notebook's cell or to the data."""

import os
import sys
from pathlib import Path

import pytest

from demo import load_config
from devicesafe.engine.training.records import fingerprints
from devicesafe.engine.training.records.continuing import as_begun
from devicesafe.engine.training.records.source import Source
from rendering import DEMO
from running import (
    ON_CPU,
    TWO_RANKS,
    assert_same_weights,
    checkpoint,
    fault,
    python,
    run,
    summary,
)

exhaustive = pytest.mark.exhaustive
SECOND = Path(__file__).parents[1] / "releases" / "2"
SHORT = ["train", "run_dir=null", "trainer.max_steps=2"]
EMA = "trainer.callbacks.ema={_target_: lightning.pytorch.callbacks.EMAWeightAveraging, decay: 0.5}"
OWN_LOSS = "loss._target_=own.Loss"
LOSS = '''
import torch
SCALE = 1
def distance(a, b, power=2):
    return (a - b).abs().pow(exponent=power)
def unused():
    return 1
class Loss(torch.nn.Module):
    """A loss."""
    def forward(self, a, b):
        return SCALE * distance(a, b).mean()
if __name__ == "__main__":
    trials = 4
'''
NO_EDITS = [
    ("A loss.", "The loss."),
    ("SCALE = 1", "# Why.\n\nSCALE = (1)"),
    ("distance(a, b).mean()", "distance(\n    a,\n    b,\n).mean()"),
    ("    return 1", "    return 2"),
    ("trials = 4", "trials = 5"),
    ("import torch", "import os\nimport torch"),
]
EDITS = [("SCALE = 1", "SCALE = 2"), ("power=2", "power=1"), ("abs", "sin"), ("mean", "sum")]


@pytest.fixture
def write(workdir, monkeypatch):
    """Writes a module, as an editor would between two commands."""
    names = set()

    def write(text, file="own.py"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(text)
        names.add(file.removesuffix(".py"))
        forget()

    def forget():
        for name in names:
            sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(workdir)
    yield write
    forget()


@pytest.fixture
def cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    return lambda text: exec(text, vars(main))


@pytest.mark.parametrize("module", ["own", "__main__"])
def test_what_counts_as_an_edit(write, cell, module):
    def hashes(old="", new=""):
        (write if module == "own" else cell)(LOSS.replace(old, new))
        return Source(DEMO).hashes(f"{module}.Loss")

    first = hashes()
    assert [edit for edit in NO_EDITS if hashes(*edit) != first] == []
    assert [edit for edit in EDITS if hashes(*edit) == first] == []


@pytest.mark.parametrize(
    "user",
    [
        "from parts import Part\ndef make(): return Part()",
        "from parts import *\ndef make(): return Part()",
        "import parts.inner\ndef make(): return parts.inner.Part()",
        "def make():\n    from parts.inner import Part\n    return Part()",
        "from parts import inner\ndef make(name): return getattr(inner, name)()",
        "from parts.inner import KINDS\ndef make(name): return KINDS[name]()",
        "import importlib\ndef make(name): return importlib.import_module(f'parts.{name}')",
    ],
)
def test_an_edit_is_followed_through_imports(write, user):
    inner = "KINDS = {}\ndef add(kind):\n    KINDS[kind.__name__] = kind\n    return kind\n"
    inner += "@add\n" * ("KINDS" in user) + "class Part: size = 1"
    write("from .inner import Part", "parts/__init__.py")
    write(inner, "parts/inner.py")
    write(user)
    before = Source(DEMO).hashes("own.make")
    write(inner.replace("size = 1", "size = 2"), "parts/inner.py")
    assert Source(DEMO).hashes("own.make")["parts/inner.py"] != before["parts/inner.py"]


def test_only_the_project_is_the_owners():
    """Or each update of the library would count as an edit."""
    assert list(Source(DEMO).hashes("demo.data.denoise.NoisyPictures")) == ["demo/data/denoise.py"]
    assert "demo/models/unet.py" in Source(DEMO).hashes("demo.models.Denoiser")
    assert Source(DEMO).hashes("torch.nn.Linear") == {}


def test_edited_code_is_another_experiment_until_it_is_undone(cli, write):
    write(LOSS)
    cli(*SHORT, OWN_LOSS)
    write(LOSS.replace(*EDITS[0]))
    longer = cli(*SHORT, OWN_LOSS, "trainer.max_steps=3").out
    assert longer.startswith("Training")
    assert longer.endswith("runs/default+code=own.py\n")
    assert "the code in own.py" in cli(*SHORT, OWN_LOSS, "run_dir=runs/default", status=2).err
    assert "own.py" in cli("evaluate", "runs/default/checkpoints/last.ckpt").err
    assert cli("runs").out.count("source changed") == 1
    assert "loss is not the same score" in cli("runs", "--best", status=2).err
    write(LOSS.replace(*NO_EDITS[0]))
    assert "runs/default has already finished" in cli(*SHORT, OWN_LOSS).out
    Path("own.py").write_text(LOSS.replace(*EDITS[1]))  # while this process has the old one
    assert "importlib.reload" in cli(*SHORT, OWN_LOSS, status=2).err


def test_an_edited_cell_is_another_experiment(cli, cell):
    command = [*SHORT, "loss._target_=__main__.Loss"]
    cell(LOSS)
    cli(*command)
    assert "already finished" in cli(*command).out
    cell("SCALE = 2")
    assert cli(*command).out.endswith("runs/default+code=main\n")


@pytest.mark.parametrize(
    "way",
    [
        pytest.param([ON_CPU], id="one"),
        pytest.param([ON_CPU, EMA], id="averaging"),
        pytest.param(["--virtual-gpus=2", "trainer.strategy=dp"], id="dp", marks=exhaustive),
        pytest.param(TWO_RANKS, id="ddp", marks=exhaustive),
        pytest.param([*TWO_RANKS, "trainer.strategy=fsdp"], id="fsdp", marks=exhaustive),
    ],
)
def test_an_unfinished_run_continues_and_its_best_score_is_measured_again(cli, write, way):
    """The edit adds to the loss, so the steps are the same and every score is worse."""
    command = ["train", OWN_LOSS, *way, "trainer.max_steps=8", "trainer.val_check_interval=3"]
    write(LOSS)
    cli(*command, fault("SIGTERM", 4), status=143)
    before = checkpoint(name="best")["best"]
    write(LOSS.replace("return SCALE", "return 100 + SCALE"))
    Path("struck").unlink()
    assert "the code in own.py" in cli(*command, fault("SIGTERM", 5), status=143).err
    best = checkpoint(name="best")
    assert (best["global_step"], best["best"]) == (3, pytest.approx(before + 100))
    assert "now scores" not in cli(*command).out
    cli(*command, "run_dir=whole")
    assert_same_weights("run", "whole")
    assert summary()["best"] == summary("whole")["best"]


def write_points(folder, count=9):
    Path(folder).mkdir()
    for number in range(count):
        Path(folder, f"{number}.txt").write_text(str(number))
    return f"data.train={{_target_: mine.PointFiles, folder: {folder}}}"


def test_edited_data_is_another_experiment_until_it_is_undone(cli):
    data = write_points("points")
    cli(*SHORT, data)
    Path("points/5.txt").write_text("6")
    assert cli(*SHORT, data).out.endswith("runs/default+data=points\n")
    Path("points/5.txt").write_text("5")
    assert "runs/default has already finished" in cli(*SHORT, data).out


def test_files_that_only_the_dataset_names_count_too(cli, write):
    write_points("points")
    write("import mine\ndef points(): return mine.PointFiles('points')")
    cli(*SHORT, "data.train._target_=own.points")
    Path("points/5.txt").write_text("6")
    assert cli(*SHORT, "data.train._target_=own.points").out.startswith("Training")


def test_a_fingerprint_reads_every_byte_and_reads_it_once(workdir, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workdir / "cache"))
    monkeypatch.setattr(fingerprints, "SETTLING_NANOSECONDS", 0)
    Path("big").mkdir()
    (file := Path("big/volume.raw")).write_bytes(bytes(100_000))
    write_points("big/points", 1200)
    first, read, hash_file = fingerprints.hash_contents("big"), [], fingerprints._hash_file
    monkeypatch.setattr(
        fingerprints, "_hash_file", lambda path: read.append(path) or hash_file(path)
    )
    assert fingerprints.hash_contents("big") == first
    assert read == []
    status = file.stat()
    file.write_bytes(bytes(99_999) + b"!")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints.hash_contents("big") != first
    assert read == [str(file)]


@exhaustive
def test_slow_hashing_does_not_time_the_other_ranks_out(write):
    slow = "fingerprints._hash_file = lambda path: time.sleep(9) or b'.'"
    write(
        f"{LOSS}\nimport time\nfrom devicesafe.engine.training.records import fingerprints\n{slow}"
    )
    run(python(*SHORT, OWN_LOSS, write_points("points", 8), *TWO_RANKS, "trainer.timeout=6"))


def test_what_was_inferred_goes_only_to_the_same_run(cli, monkeypatch):
    from devicesafe.engine.training.records.checkpoints import write_checkpoint

    cosine = "scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    settings = [*SHORT[1:], cosine, write_points("points")]

    def inferred(*more, fresh=False):
        return as_begun(
            load_config("configs/default.yaml", [*settings, *more]), fresh
        ).data.inferred

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cli("train", *settings)
    saved = checkpoint("runs/default")
    saved["config"]["data"]["inferred"] = {"bits": 12}
    write_checkpoint(saved, Path("runs/default/checkpoints/last.ckpt"))
    assert inferred() == {"bits": 12}
    assert inferred(fresh=True) is None
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert inferred(fresh=True) == {"bits": 12}
    Path("points/5.txt").write_text("6")
    assert inferred() is None
    assert inferred("data.inferred={bits: 12}") is None  # as from the old run's config.yaml
