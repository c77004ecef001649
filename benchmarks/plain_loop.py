"""A hand-written loop with the default network and data: `plain_loop post|ours STEPS`."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

from demo.data.denoise import NoisyPictures
from demo.losses import FusedGradientLoss
from demo.models import Denoiser

from . import forum


def main(style: str, steps: int) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    if style == "post":
        torch.channels_last = torch.contiguous_format  # takes the layout out of the same network
    edges = forum.gradient_loss if style == "post" else FusedGradientLoss()
    model: torch.nn.Module = Denoiser().to(device)
    if ranks > 1:
        dist.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    loader = DataLoader(NoisyPictures("samples/train", min_samples=256), 16 // ranks, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (noisy, clean) in enumerate(itertools.islice(batches, steps), 1):
        prediction, clean = model(noisy.to(device)), clean.to(device)
        loss = F.l1_loss(prediction, clean) + edges(prediction, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(step, loss.item(), file=sys.stderr)
        if step == 10:
            start = time.perf_counter()
    if rank == 0:
        print("samples/s", 16 * (steps - 10) / (time.perf_counter() - start))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
