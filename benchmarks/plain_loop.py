"""A hand-written training loop: `plain_loop plain|ours ROOT WARM_UP STEPS`.

`plain` shares no code with the project. `ours` takes its network, loss and dataset.
"""

import itertools
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from . import forum
from .plain_parts import PillowCrops, PlainDenoiser

BATCH_SIZE = 16


def build_parts(kind: str, root: str) -> tuple[Any, Any, Any]:
    if kind == "plain":
        return PlainDenoiser(), forum.gradient_loss, PillowCrops(root)
    from demo.data.denoise import NoisyPictures
    from demo.losses import FusedGradientLoss
    from demo.models import Denoiser

    return Denoiser(), FusedGradientLoss(), NoisyPictures(root, min_samples=256)


def main(kind: str, root: str, warm_up: int, steps: int) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    model, gradient_loss, dataset = build_parts(kind, root)
    model.to(device)
    if ranks > 1:
        dist.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    sampler: Any = DistributedSampler(dataset, ranks, rank)
    loader = DataLoader(dataset, BATCH_SIZE // ranks, sampler=sampler)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (noisy, clean) in enumerate(itertools.islice(batches, steps), 1):
        prediction, clean = model(noisy.to(device)), clean.to(device)
        loss = F.l1_loss(prediction, clean) + gradient_loss(prediction, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step in (warm_up, steps):  # reading the loss waits for the GPU
            print(step, loss.item(), file=sys.stderr)
        if step == warm_up:
            start = time.perf_counter()
    if rank == 0:
        print("samples/s", BATCH_SIZE * (steps - warm_up) / (time.perf_counter() - start))
    if ranks > 1:
        dist.barrier()
        sys.stdout.flush()
        os._exit(0)  # freeing DDP's process group can deadlock with gloo's threads


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
