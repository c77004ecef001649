"""Closures and local classes work where the caller cannot fork, or the system has no fork."""

import abc
import dataclasses
import enum
import functools
import os
import pickle
import subprocess
import sys
import threading
import types
import xml.dom.minidom
from typing import Generic, NamedTuple, TypeVar

import pytest
import torch
from torch import nn

from devicesafe import BadInput, CannotSimulate, check
from devicesafe.checker import schedule
from devicesafe.checker.isolation.pickling import portable

ONE_GPU = ["data_parallel", "ddp", "dtype"]
T = TypeVar("T")


class InTestModule(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.ones(self.out_features)


@pytest.fixture
def cannot_fork(monkeypatch):
    """As after one backward pass on a machine with a GPU. A new interpreter still can."""
    monkeypatch.setattr(schedule, "can_fork", lambda: False)


def test_a_closure_over_a_class_of_a_test_module(cannot_fork):
    width = 3
    report = check(lambda: InTestModule(width, 2), lambda: torch.ones(4, width), skip=ONE_GPU)
    line = InTestModule.forward.__code__.co_firstlineno + 1
    assert [(e.kind, e.file, e.line) for e in report.errors] == [("device_mix", __file__, line)]


@pytest.mark.exhaustive
def test_bad_input_comes_back_from_the_new_interpreter(cannot_fork):
    with pytest.raises(BadInput, match=r"nn\.Module"):
        check(lambda: 3, lambda: torch.ones(4))


def test_what_cannot_be_sent_is_no_finding(cannot_fork):
    sizes = (size for size in (3, 4))
    with pytest.raises(CannotSimulate, match="generator"):
        check(lambda: nn.Linear(*sizes), lambda: torch.ones(4, 3))


HANGS_UNDER_DDP = """\
import threading, torch
from devicesafe import check
class Net(torch.nn.Linear):
    def forward(self, x):
        print("\\N{GREEK SMALL LETTER ALPHA}")
        if torch.distributed.is_initialized():
            threading.Event().wait()
        return super().forward(x)
net = Net(3, 2)
report = check(lambda: net, lambda: torch.ones(4, 3), 2, ["data_parallel", "dtype"], timeout=15)
print([(f.setting, f.kind, f.line) for f in report.findings])
"""
# Each runs as sitecustomize.py in every process. torch goes first, since its build is for Linux.
LIKE_WINDOWS = """
import faulthandler, multiprocessing, os, signal, socket, subprocess, sys, torch._dynamo
del os.fork, os.register_at_fork, os.killpg, os.getpgrp, socket.AF_UNIX, faulthandler.register
del signal.SIGKILL, signal.SIGSTOP, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)
multiprocessing.get_all_start_methods = lambda: ["spawn"]
subprocess.Popen.kill = lambda self: self.send_signal(9)
"""
LIKE_MACOS = """
import os, platform, torch._dynamo
platform.system = lambda: "Darwin"
os.fork = os.abort
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("system", [LIKE_WINDOWS, LIKE_MACOS], ids=["Windows", "macOS"])
def test_a_script_without_a_main_guard_on_a_system_without_fork(tmp_path, system):
    (tmp_path / "sitecustomize.py").write_text(system)
    (tmp_path / "script.py").write_text(HANGS_UNDER_DDP)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}  # Windows' default encoding lacks most letters too
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=env, capture_output=True, text=True
    )
    assert done.stdout == "[('ddp', 'hang', 7)]\n", done.stderr


def sent(*functions):
    return pickle.loads(pickle.dumps(portable(*functions)))


def test_local_classes_of_every_sort_arrive_whole():
    class Colour(enum.IntEnum):
        RED = 2

        def twice(self):
            return 2 * self

    class Pair(NamedTuple):
        left: int
        right: int = 1

    @dataclasses.dataclass(frozen=True, slots=True)
    class Settings:
        sizes: list = dataclasses.field(default_factory=lambda: [3])

    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    class Abstract(abc.ABC, Generic[T]):
        @abc.abstractmethod
        def size(self): ...

    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Concrete(Abstract[int]):
        lock = threading.Lock()

        def size(self, *, extra=1):
            with self.lock:
                return self.cached + self.make().plain + extra

        cached = functools.cached_property(lambda self: factorial(3))
        plain = property(lambda self: 10)
        make = classmethod(lambda cls: cls())

    @torch.enable_grad()
    def use():
        Doubles.apply(x := torch.ones((), requires_grad=True)).backward()
        settings = dataclasses.asdict(dataclasses.replace(Settings()))
        tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
        values = Colour.RED.twice(), Pair(0)._asdict(), settings, Concrete().size(), tag
        return Concrete, values, x.grad.item()

    (copy,) = sent(use)
    assert copy()[0] is not Concrete
    assert copy()[1:] == use()[1:]


def test_a_module_that_cannot_be_imported_arrives_with_its_contents():
    settings = types.ModuleType("settings")
    settings.width = 3
    (copy,) = sent(lambda: settings.width)
    assert copy() == 3


def test_what_two_functions_share_stays_shared():
    net = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    view, count = net.bias.detach()[:1], 0

    def change():
        nonlocal count
        count += 1
        view.fill_(7)

    write, read = sent(change, lambda: (count, net(torch.zeros(2))[0].item()))
    write()
    assert read() == (1, 7)
    assert count == 0
