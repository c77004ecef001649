"""Lightning's own callbacks work, or are refused by name."""

import json
from pathlib import Path

import pytest
import torch

from recipes import EMA, NET
from running import ON_CPU, assert_same_weights, checkpoint, fault, logged, summary, train_many

VALIDATE = "trainer.val_check_interval=6"
LOGS = "trainer.callbacks.logs={_target_: user_callbacks.Logs}"


def builtin(name, arguments=""):
    return f"trainer.callbacks.{name}={{_target_: lightning.pytorch.callbacks.{name}, {arguments}}}"


WORKING = {
    "DeviceStatsMonitor": "",
    "EarlyStopping": "monitor: val/loss, patience: 99",
    "EMAWeightAveraging": "",
    "LambdaCallback": "",
    "LearningRateMonitor": "log_momentum: true",
    "ModelCheckpoint": "every_n_train_steps: 4",
    "ModelSummary": "",
    "RichModelSummary": "",
    "RichProgressBar": "",
    "SpikeDetection": "atol: 99",
    "TQDMProgressBar": "",
    "Timer": "duration: '00:01:00:00'",
    "WeightAveraging": "",
}
REFUSED = {
    "BackboneFinetuning": "",
    "BatchSizeFinder": "",
    "GradientAccumulationScheduler": "scheduling: {0: 2}",
    "LearningRateFinder": "",
    "ModelPruning": "pruning_fn: l1_unstructured",
    "OnExceptionCheckpoint": "dirpath: mine",
    "StochasticWeightAveraging": "swa_lrs: 0.1",
}


STOP = "trainer.callbacks.stop={_target_: mine.Terminate, step: 8}"


def with_callback(name):
    return [VALIDATE, builtin(name, WORKING[name]), f"run_dir={name}"]


def assert_trained_as_without_callbacks(name):
    saved = checkpoint(name)
    trained = saved.get("current_model_state", saved["state_dict"])  # not the average
    torch.testing.assert_close(trained, checkpoint("without")["state_dict"], rtol=0, atol=0)


@pytest.mark.exhaustive
def test_callbacks_leave_training_alone_through_a_stop(cli):
    cli("train", VALIDATE, ON_CPU, "run_dir=without")
    for name in WORKING:
        cli("train", *with_callback(name), ON_CPU, STOP, status=143)
        cli("train", *with_callback(name), ON_CPU)
        assert_trained_as_without_callbacks(name)


@pytest.mark.exhaustive
def test_a_rank_without_validation_samples_does_not_stop_early(workdir):
    one_sample = "data.val.count=1"
    train_many(2, [[*with_callback("EarlyStopping"), one_sample, "trainer.max_steps=7"]])
    assert summary("EarlyStopping")["steps"] == 7


@pytest.mark.exhaustive
def test_callbacks_leave_two_ranks_alone_through_a_stop(workdir):
    runs = [[VALIDATE, "run_dir=without"]]
    for name in WORKING:
        runs += [[*with_callback(name), STOP], with_callback(name)]
    train_many(2, runs)
    for name in WORKING:
        assert_trained_as_without_callbacks(name)


@pytest.mark.parametrize(("name", "arguments"), REFUSED.items())
def test_one_that_cannot_work_is_refused_by_name(cli, name, arguments):
    assert f"{name} cannot work" in cli("train", builtin(name, arguments), status=2).err
    assert not Path("run").exists()


def test_ema_saves_and_scores_the_average(cli):
    weights = []
    for steps in (1, 2):
        cli("train", f"trainer.max_steps={steps}", "run_dir=plain")
        weights.append(checkpoint("plain")["state_dict"]["model.weight"])
    cli("train", EMA, "trainer.max_steps=2")
    average = 0.8 * weights[0] + 0.2 * weights[1]
    torch.testing.assert_close(checkpoint()["state_dict"]["model.weight"], average)
    loss = summary()["val"]["loss"]
    assert f"loss {loss:.4g}" in cli("evaluate", "run/checkpoints/last.ckpt").out


def test_ema_copies_integer_buffers(cli):
    ema = builtin("EMAWeightAveraging", "decay: 0.9999")
    cli("train", "model={_target_: unusual.WithPositions}", ema)
    assert torch.equal(checkpoint()["state_dict"]["model.position_ids"], torch.arange(512))


@pytest.mark.parametrize("order", [1, -1])
def test_every_validation_hook_sees_the_average(cli, order):
    sees = "trainer.callbacks.sees={_target_: user_callbacks.SeesWeights}"
    cli("train", *[sees, EMA][::order], "trainer.max_steps=3")
    last = checkpoint()
    average = last["state_dict"]["model.weight"][0, 0].item()
    assert json.loads(Path("seen.json").read_text()) == [average] * 4
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(checkpoint("mine")[key], last[key], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_without_ema_a_run_continues_from_the_trained_weights(cli):
    cli("train", NET, EMA, fault("SIGTERM", 8), status=143)
    cli("train", NET)
    cli("train", NET, "run_dir=whole")
    assert_same_weights("run", "whole")


def test_a_timer_interrupts_and_does_not_finish(cli):
    timer = builtin("Timer", "duration: {seconds: 0}")
    for step in (1, 2):
        assert f"Stopped and saved at step {step}." in cli("train", timer).out
    assert not Path("run/summary.json").exists()
    cli("train")
    cli("train", "run_dir=whole")
    assert_same_weights("run", "whole")


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_callback_on_one_rank_finishes_an_accumulating_run(cli, devices):
    finish = "trainer.callbacks.finish={_target_: user_callbacks.FinishesOnOneRank}"
    way = [ON_CPU, f"trainer.devices={devices}", "trainer.accumulate_grad_batches=2"]
    assert "Finished 7 steps" in cli("train", finish, *way, "trainer.timeout=30").out


def test_what_a_callback_logs_reaches_the_csv_and_can_be_monitored(cli):
    cli("train", LOGS, VALIDATE, "checkpoint.monitor=distance", "checkpoint.mode=min")
    assert all(float(row["twice"]) == 2 * int(row["step"]) for row in logged())
    assert [row["distance"] for row in logged()[:3]] == ["6.0", "", "0.0"]
    assert checkpoint(name="best")["global_step"] == 12


@pytest.mark.parametrize("extra", [[], [LOGS]], ids=["at the start", "at the first validation"])
def test_monitoring_a_name_that_nothing_logs(cli, extra):
    error = cli("train", builtin("EarlyStopping", "monitor: val_loss"), *extra, status=2).err
    assert "EarlyStopping monitors val_loss, which nothing logs. Did you mean val/loss?" in error


@pytest.mark.exhaustive
def test_model_summary_prints(workdir):
    printed = train_many(1, [[builtin("ModelSummary")]]).stderr
    assert "model | Linear" in printed


def test_model_checkpoint_saves_by_time(cli):
    often = "train_time_interval: {_target_: datetime.timedelta}, dirpath: mine, save_top_k: -1"
    cli("train", builtin("ModelCheckpoint", often), "trainer.max_steps=4")
    assert len(list(Path("mine").iterdir())) >= 3
