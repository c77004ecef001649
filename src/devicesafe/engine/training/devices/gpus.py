"""Finds out whether this build of torch can use the GPUs that it counts."""

import os
import re
import warnings

import torch


def disable_nvml_check() -> None:
    """Makes `torch.cuda.is_available()` ask the CUDA runtime, and not NVML.

    Importing Lightning switches it to NVML, which accepts a driver that is too old. Lightning then
    crashes on the GPUs' generators, even in a run on the CPU.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def find_obstacles() -> list[str | None]:
    """For each visible GPU, why torch cannot use it, or None if it can."""
    count = torch.cuda.device_count()  # asks NVML, which works with any driver
    if not (count and torch.version.cuda):
        return [None] * count
    disable_nvml_check()
    with warnings.catch_warnings(action="ignore"):  # torch's warnings are long, and say the same
        try:
            torch.cuda.is_available()  # triggers its one-time warning of an old driver
            return [_missing_kernels(gpu) for gpu in range(count)]
        except RuntimeError as error:
            return [re.split(r"\. |\n", str(error))[0]] * count


def _missing_kernels(gpu: int) -> str | None:
    """Says why this build has no kernels for the GPU, or returns None if it has.

    A binary (sm) runs on later cards of its major version, and PTX (compute) on all later cards.
    """
    card = torch.cuda.get_device_capability(gpu)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in targets:
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return None
    if not targets:
        return None
    name = torch.cuda.get_device_name(gpu)
    return f"It has no kernels for {name}, of compute capability {card[0]}.{card[1]}"
