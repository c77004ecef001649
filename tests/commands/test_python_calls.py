"""Python code can train repeatedly, gets the summary, and finds its process as it was."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from demo import load_config, train
from devicesafe.engine.training.trainer import lightning_internals
from devicesafe.failures import Failure, Terminated
from running import ON_CPU, fault, summary

pytestmark = pytest.mark.usefixtures("workdir")


def config(*overrides):
    return load_config("configs/default.yaml", [ON_CPU, *overrides])


def global_state():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "levels": [logging.getLogger(f"lightning.{name}").level for name in ("pytorch", "fabric")],
        "generators": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch's generator": torch.get_rng_state().tolist(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "dtype": torch.get_default_dtype(),
        "hooks and streams": (threading.excepthook, sys.stdout, sys.stderr),
        "children": set(psutil.Process().children()),
    }


def test_training_returns_its_summary():
    outcome = train(config())
    assert outcome.text.startswith("Finished 30 steps")
    assert outcome.status == 0
    assert outcome.summary == summary()
    assert train(config()).summary == summary()  # of the run that has already finished
    assert train(config("run_dir=other")).summary["val"] == summary()["val"]


def test_a_finished_or_stopped_run_changes_nothing_global():
    settings = ["trainer.deterministic=true", "trainer.precision=64-true", "workers=1"]
    before = global_state()
    with pytest.raises(Terminated):
        train(config(*settings, fault("SIGTERM", 3)))
    assert global_state() == before
    train(config(*settings))
    assert global_state() == before


def test_training_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, config()).result().summary["steps"] == 30


def test_a_private_name_that_lightning_has_dropped_is_reported(monkeypatch):
    monkeypatch.setattr(lightning_internals, "MANUAL_STEPS", "fit_loop.renamed")
    with pytest.raises(Failure, match=r"has no fit_loop\.renamed"):
        train(config())
