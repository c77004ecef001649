"""A sweep starts at once, and tells the truth about a run that another process has."""

from pathlib import Path

import pytest

from devicesafe.engine.config import loading
from devicesafe.engine.training.devices import launch
from devicesafe.engine.training.records.lock import lock_folder


def test_a_large_grid_starts_after_a_few_configs(cli, monkeypatch):
    checked, check_values = [], loading.check_values
    monkeypatch.setattr(loading, "check_values", lambda c: checked.append(check_values(c)))
    monkeypatch.setattr(launch, "call_in_new_process", lambda *_: 1 / 0)
    seeds = ",".join(map(str, range(50)))
    with pytest.raises(ZeroDivisionError):
        cli("sweep", f"seed={seeds}", "optimizer.lr=0.1,0.2,0.3", "trainer.precision=32,bf16")
    assert len(checked) < 12


@pytest.mark.parametrize("typo", ["4,0,8", "4,2.5,8", "4,x,8", "2.0,2.5,4.0", "4,true,8"])
def test_a_typo_in_any_value_shows_before_training(cli, typo):
    assert "batch_size" in cli("sweep", "seed=0,1", f"batch_size={typo}", status=2).err
    assert not Path("run").exists()


def test_editing_the_file_does_not_change_a_running_sweep(cli, monkeypatch):
    sizes = []

    def train(function, config, fresh):
        sizes.append(config.batch_size)
        Path("configs/default.yaml").write_text("half: [edited")
        return config.run_dir

    monkeypatch.setattr(launch, "call_in_new_process", train)
    cli("sweep", "seed=0,1")
    assert sizes == [8, 8]


@pytest.mark.exhaustive  # it waits for the lock
def test_a_live_run_has_not_failed(cli, monkeypatch):
    monkeypatch.setattr(launch, "call_in_new_process", lambda function, *args: function(*args))
    lock = lock_folder(Path("run/seed=0"))
    printed = cli("sweep", "seed=0,1", "trainer.max_steps=1")
    lock.release()
    assert "1 of 2 runs were left to another process: run/seed=0" in printed.out
    assert "fail" not in printed.out + printed.err
