"""Neither the device count nor an interruption changes what the project trains."""

from pathlib import Path

import torch

from {{ cookiecutter.project_slug }} import load_config, project

PROJECT = Path(__file__).parents[1]
# The default config, or else another of the project's, or else the smoke test's.
CONFIG = [
    *PROJECT.glob("configs/default.yaml"),
    *sorted(PROJECT.glob("configs/**/[!_]*.y*ml")),
    PROJECT / "tests/smoke.yaml",
][0]
SHORT = [
    "batch_size=4",
    "workers=0",
    "micro_batch_size=null",
    "trainer.max_steps=4",
    "trainer.accumulate_grad_batches=1",
    "trainer.sync_batchnorm=null",
    "drop_last=true",
    "trainer.strategy=auto",
    "trainer.deterministic=warn",
]


def short_run():
    """Overrides for a few steps. Noise, such as dropout, is the same only with a fixed split."""
    own = load_config(CONFIG)
    splits_freely = own.micro_batch_size is None and own.trainer.sync_batchnorm is not False
    if splits_freely and not project.has_noise(own):
        return SHORT
    return [*SHORT, f"micro_batch_size={min(own.micro_batch_size or 2, 2)}"]


def test_two_ranks_train_what_one_does(tmp_path):
    # Plain SGD, because Adam would blow up the rounding error of a gradient near zero.
    plain = [*short_run(), "optimizers=null", "param_groups=null", "scheduler=null"]
    plain += ["optimizer={_target_: torch.optim.SGD, lr: 0.01}"]
    plain += ["trainer.accelerator=cpu", "trainer.precision=32-true"]

    def weights_on(devices):
        folder = tmp_path / str(devices)
        overrides = [*plain, f"trainer.devices={devices}", f"run_dir={folder}"]
        project.train(load_config(CONFIG, overrides))
        return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]

    torch.testing.assert_close(weights_on(2), weights_on(1), rtol=0, atol=1e-5)


def test_a_stopped_run_ends_on_the_same_weights(train, capsys):
    command = [f"--config={CONFIG}", *short_run(), "trainer.devices=1", "trainer.callbacks=null"]
    uninterrupted = train("uninterrupted", *command)
    if "deterministic" in capsys.readouterr().err:  # no two runs of this model agree on a GPU
        command += ["trainer.accelerator=cpu"]
        uninterrupted = train("uninterrupted_on_cpu", *command)
    terminate = "trainer.callbacks=[{_target_: tests.parts.Terminate, step: 2}]"
    assert train("stopped", *command, terminate, status=143)["global_step"] == 2
    resumed = train("stopped", *command)
    torch.testing.assert_close(resumed["state_dict"], uninterrupted["state_dict"], rtol=0, atol=0)
