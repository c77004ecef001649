"""Derives seeds from a key, such as the step, so that checkpoints need no random state."""

import hashlib
import random
import struct

import numpy as np
import torch

SeedKey = tuple[int | str, ...]  # says where random numbers are drawn, such as a step and a rank


def seeds(*key: int | str) -> tuple[int, ...]:
    """Hashes the key into four 32-bit seeds."""
    return struct.unpack("<4I", hashlib.blake2b(repr(key).encode(), digest_size=16).digest())


def seed_all(*key: int | str, cuda: bool = False) -> None:
    """Seeds the global generators of torch, numpy and Python, and with `cuda` those of the GPUs."""
    # All three are Mersenne Twisters, so one seed would make their draws agree.
    for_torch, for_numpy, for_python, for_cuda = seeds(*key)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
    if cuda:
        torch.cuda.manual_seed_all(for_cuda)


def seed_replica(*key: int | str) -> None:
    """Seeds the current GPU alone, as each of DataParallel's threads must."""
    torch.cuda.manual_seed(seeds(*key)[-1])
