"""Renders one project for each task, so that tests import and run exactly what users get."""

import compileall
import os
import shutil
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from rendering import REPO, SLUGS, render

SUPPORT = Path(__file__).with_name("support")


def pytest_configure(config):
    folder = Path(tempfile.mkdtemp(prefix="rendered-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    projects = [render(folder, project_slug=slug, task=task) for task, slug in SLUGS.items()]
    # Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile the library again.
    compileall.compile_dir(REPO / "src", quiet=1)
    sources = [str(project / "src") for project in projects]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join([*sources, str(REPO / "src"), str(SUPPORT)])
    os.environ["IMAGE_CACHE_DIR"] = str(folder / "image-cache")
    os.environ["XDG_STATE_HOME"] = str(folder / "state")  # for the record of trained blocks
    os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
    # make hands its variables down, and they would reach a generated project's own Makefile.
    for name in ("MAKEFLAGS", "ARGS", "PYTHON", "VENV"):
        os.environ.pop(name, None)
    if sys.platform in ("linux", "darwin"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory whose default config trains on `mine.Points`."""
    (tmp_path / "configs").mkdir()
    shutil.copy(SUPPORT / "points.yaml", tmp_path / "configs/default.yaml")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def real_gpus():
    """Their number. `make test-gpu` fails without one, so that it cannot be taken for a pass."""
    import torch  # only now, since it reads OMP_NUM_THREADS as it loads

    if not torch.cuda.is_available():
        stop = pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip
        stop("needs a real CUDA GPU, and there is none")
    return torch.cuda.device_count()


@pytest.fixture
def cli(workdir, monkeypatch, capfd):
    """Runs a command in this process, which saves importing Lightning again."""
    from devicesafe.engine.system.signals import STOP_SIGNALS

    def run(*arguments, package="demo", status=0):
        monkeypatch.setattr(sys, "argv", [package, *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        capfd.readouterr()
        try:
            found = import_module(f"{package}.__main__").main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        out, err = capfd.readouterr()
        assert found == status, out + err
        if status == 2:
            assert len(err.splitlines()) == 1, err
        return SimpleNamespace(out=out, err=err)

    return run
