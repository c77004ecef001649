"""Translates settings as Hydra and Lightning spell them, or says what to write in their place."""

import re
from typing import Any

from ...failures import InputError

# Other spellings of a value, by key.
ALIASES: dict[str, dict[str, Any]] = {
    "trainer.accelerator": {"gpu": "cuda"},
    "trainer.strategy": {"none": "auto"},
    "trainer.devices": {"-1": "auto"},
    "trainer.max_steps": {"-1": None},
    "trainer.max_epochs": {"-1": None},
    "trainer.limit_val_batches": {"1.0": None},
    "trainer.overfit_batches": {"0": None, "0.0": None},
    "trainer.precision": {
        **dict.fromkeys(["16", "fp16", "float16"], "16-mixed"),
        **dict.fromkeys(["bf16", "bfloat16"], "bf16-mixed"),
        **dict.fromkeys(["fp32", "float32"], "32-true"),
        **dict.fromkeys(["fp64", "float64"], "64-true"),
    },
}
# Lightning reads a float up to 1.0 as a share of an epoch. Here these keys are counts.
COUNTS = {
    "trainer.val_check_interval": "optimizer steps",
    "trainer.limit_val_batches": "batches",
    "trainer.overfit_batches": "batches",
}
# What to write in place of a key of another tool, in whichever section it stands.
ADVICE = {
    "ckpt_path resume resume_from_checkpoint": (
        "The same command continues the run in run_dir. init_from=FILE starts a new one from a "
        "checkpoint's weights."
    ),
    "lr learning_rate": "Write optimizer.lr.",
    "weight_decay": "Write optimizer.weight_decay.",
    "lr_scheduler": "Write scheduler.",
    "criterion": "Write loss.",
    "dataset root data_dir": "Write data.train.root and data.val.root.",
    "datamodule": "Write data: {_target_: ...} for a LightningDataModule.",
    "epochs num_epochs n_epochs": "Write trainer.max_epochs.",
    "steps num_steps": "Write trainer.max_steps.",
    "num_workers": "Write workers.",
    "seed_everything": "Write seed.",
    "gpus num_processes": "Write trainer.devices, which is a count.",
    "device": "Write trainer.accelerator, and pick GPUs with CUDA_VISIBLE_DEVICES.",
    "logger": "Write trainer.loggers, which holds blocks. CSV and TensorBoard are always on.",
    "default_root_dir output_dir log_dir dirpath hydra name task_name": "Write run_dir.",
    "defaults": "Write extends: [one.yaml, other.yaml].",
    "experiment config extends": "Choose a file with --config configs/NAME.yaml.",
    "fast_dev_run debug": "Write trainer.limit_val_batches=1 and trainer.max_steps=1 for that.",
    "limit_train_batches": "Write trainer.max_steps, or trainer.overfit_batches.",
    "limit_test_batches": "Give trainer.limit_val_batches to `evaluate --split test`.",
    "every_n_epochs every_n_train_steps": "Write checkpoint.every_n_steps.",
    "profiler profile": "Write trainer.profile_steps=5.",
    "train test": "A dataset goes under data. To test, run `evaluate CHECKPOINT --split test`.",
    "strict": "Write init_strict.",
    "max_time": "Add a lightning.pytorch.callbacks.Timer to trainer.callbacks.",
    "save_top_k": "Add a lightning.pytorch.callbacks.ModelCheckpoint to trainer.callbacks.",
    "min_epochs min_steps": "Remove it: only a callback, such as EarlyStopping, ends a run early.",
    "gradient_clip_algorithm": "Remove it: trainer.gradient_clip_val clips the norm.",
    "benchmark detect_anomaly enable_checkpointing enable_model_summary enable_progress_bar "
    "inference_mode limit_predict_batches pin_memory plugins reload_dataloaders_every_n_epochs "
    "save_last use_distributed_sampler _target_": "Remove it: there is no such setting here.",
}


def advice_for(name: str) -> str | None:
    return next((advice for names, advice in ADVICE.items() if name in names.split()), None)


def translate(key: str, value: Any) -> Any:
    """Returns a key's value in this project's spelling, or raises if it has no equivalent."""
    text = str(value).lower()
    if text in ALIASES.get(key, ()):
        return ALIASES[key][text]
    if key == "trainer.deterministic" and isinstance(value, str):  # as OmegaConf reads a bool
        return {"1": True, "y": True, "0": False, "n": False}.get(text, value)
    if key in COUNTS and isinstance(value, float) and 0 < value <= 1:
        raise InputError(
            f"{key} counts {COUNTS[key]}, and cannot be a share of an epoch such as {value}. "
            "Write a whole number. An epoch has len(dataset) / batch_size batches."
        )
    if key == "trainer.devices" and re.fullmatch(r"\[[\d, ]+\]|\d+,[\d, ]*", text):
        gpus = re.findall(r"\d+", text)
        raise InputError(
            f"trainer.devices is a count. To pick GPUs, set CUDA_VISIBLE_DEVICES={','.join(gpus)} "
            "in the environment, and leave it at auto."
        )
    if key == "trainer.accelerator" and text.startswith("cuda:"):
        raise InputError(f"{key} takes no index: set CUDA_VISIBLE_DEVICES={text[5:]} to pick GPUs.")
    if key == "trainer.accelerator" and text == "mps":
        raise InputError(f"{key} cannot be mps: Apple's GPUs are not supported. Write cpu or auto.")
    if key == "trainer.strategy" and text.startswith("deepspeed"):
        raise InputError(f"{key} cannot be {text}. To shard the network, write fsdp.")
    if key == "trainer.precision" and text == "16-true":
        raise InputError(f"{key} cannot be 16-true. For float16, write 16-mixed.")
    if key in ("trainer.accelerator", "trainer.precision") and isinstance(value, str):
        return value if "${" in value else text
    return value


def translate_blocks(value: Any, key: str = "") -> Any:
    """Drops keys that only Hydra needs, and renames pytorch_lightning to lightning.pytorch."""
    if isinstance(value, list):
        return [translate_blocks(item, f"{key}{index}.") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    block = {name: translate_blocks(item, f"{key}{name}.") for name, item in value.items()}
    block.pop("_convert_", None)
    # An optimizer or a scheduler is always called later, with its first argument.
    called_later = re.fullmatch(r"(optimizer|optimizers\.[^.]+|scheduler|objective)\.", key)
    if called_later or block.get("_partial_") is False:
        block.pop("_partial_", None)
    if block.pop("_recursive_", True) is not True:
        raise InputError(f"remove {key}_recursive_: a block inside a block is always built.")
    if "_args_" in block:
        raise InputError(f"{key}_args_ is not supported: give each argument by its name.")
    if "." in str(block.get("class_path")) and ("init_args" in block or "_target_" not in block):
        raise InputError(f"{key}class_path: write _target_, with the arguments beside it.")
    target = str(block.get("_target_"))
    if key.startswith("trainer.") and target.startswith("pytorch_lightning."):
        block["_target_"] = target.replace("pytorch_lightning", "lightning.pytorch", 1)
    return block
