"""Gives every logger the run's config, as dotted keys."""

import re
from collections.abc import Iterable

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from ....failures import warn
from ...config import Config
from ...config.saved import flatten, to_stored


def log_hyperparameters(config: Config, loggers: Iterable[Logger], scores: Iterable[str]) -> None:
    """Logs the config. `scores` names the metric columns of TensorBoard's HParams table."""
    settings = {
        # MLflow refuses other characters in a name, such as the * of a parameter group.
        re.sub(r"[^\w.-]", "_", key): value if isinstance(value, int | float) else str(value)
        for key, value in flatten(to_stored(config))
        if not key.startswith(("trainer.loggers", "environment.trainer."))
    }
    columns = {f"val/{name}": 0 for name in scores}
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):  # its own method would log a made-up score
            logger.hparams = dict(settings)  # for hparams.yaml
            for summary in hparams(settings, columns):
                logger.experiment.file_writer.add_summary(summary)
            continue
        try:
            logger.log_hyperparams(dict(settings))
        except Exception as error:  # MLflow refuses a new max_steps for a run that it continues
            reason = str(error).partition("\n")[0]
            warn(f"{type(logger).__name__} refused the hyperparameters: {reason:.300}")
