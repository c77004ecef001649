"""A user's parts that show, or bring about, what only happens on real hardware."""

import errno
import json
import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils._pytree import tree_leaves


class Pooling(nn.Linear):
    """Adaptive pooling has no deterministic backward pass on CUDA."""

    def __init__(self):
        super().__init__(4, 9)

    def forward(self, x):
        pooled = nn.functional.adaptive_avg_pool2d(super().forward(x).view(-1, 1, 3, 3), 2)
        return pooled.flatten(1)[:, :1]


class NotesSeeds(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        if self.training:
            with Path("seeds").open("a") as file:
                file.write(f"{x.device} {torch.cuda.initial_seed()}\n")
        return super().forward(x)


class ShowsTF32(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        allowed = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        print("TF32 in convolutions: {}, in products: {}".format(*allowed))
        return super().forward(x)


class SetsPrecision(nn.Linear):
    """Asks for TF32 with torch's newer switch, after which reading the older ones raises."""

    def __init__(self):
        super().__init__(4, 1)
        torch.backends.cuda.matmul.fp32_precision = "tf32"


class NothingToLearn(nn.Module):
    """A loss over the labelled samples, of which there are none."""

    def forward(self, prediction, target):
        return prediction.new_zeros(())

    def count(self, target):
        return 0


class MakesATensor(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        return super().forward(x + torch.arange(4, device=x.device))


class Dawdles(nn.Sequential):
    """Takes a second for each of its layers on the CPU."""

    def __init__(self):
        super().__init__(*(nn.Linear(4, 4) for _ in range(60)), nn.Linear(4, 1))
        for layer in self:
            layer.register_forward_hook(lambda layer, x, output: time.sleep(output.is_cpu))


class Deep(nn.Sequential):
    def __init__(self, width=256):
        inner = [nn.Linear(width, width) for _ in range(16)]
        super().__init__(nn.Linear(4, width), *inner, nn.Linear(width, 1))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        return super().forward(x) * self.scale


class OneLargeLayer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 1023), nn.Linear(1023, 1023), nn.Linear(1023, 1))


class NotesSetup(Callback):
    """Writes what a rank has when training starts, and what it holds in a save."""

    def __init__(self):
        self.found = {}

    def on_train_start(self, trainer, module):
        peak = torch.cuda.max_memory_allocated() if module.device.type == "cuda" else 0
        self._write(trainer, backend=dist.get_backend(), peak_bytes=peak)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        state = tree_leaves([checkpoint["state_dict"], checkpoint["optimizer_states"]])
        self._write(trainer, saved_bytes=sum(getattr(value, "nbytes", 0) for value in state))

    def _write(self, trainer, **found):
        self.found |= found
        Path(f"setup-{trainer.global_rank}.json").write_text(json.dumps(self.found))


def notes_peak(prediction, target):
    """A metric, which `evaluate` runs, unlike a callback. It works only on a GPU."""
    if dist.is_initialized():
        Path(f"peak-{dist.get_rank()}").write_text(str(torch.cuda.max_memory_allocated()))
    return (prediction * torch.ones(1, device="cuda")).mean()


class FailsBehindNccl(Callback):
    """Rank 1 fails. Rank 0 does not notice, as when it waits for its GPU in a collective."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            raise ZeroDivisionError("my own mistake")
        time.sleep(600)


class SlowUpload(CSVLogger):
    def __init__(self):
        super().__init__("uploads")

    def finalize(self, status):
        if os.environ["RANK"] == "0":
            time.sleep(5)
            Path("uploaded").touch()


def flock_is_unsupported(*_):
    """Stands in for `fcntl.flock` on a file system such as Lustre without its flock option."""
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def pretend_to_be(host):
    """Gives this process a host name that resolves to loopback, as Debian's installer does."""
    resolve, init_process_group = socket.getaddrinfo, dist.init_process_group

    def init_on_loopback(*args, **kwargs):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # gloo would resolve the machine's real name
        init_process_group(*args, **kwargs)

    dist.init_process_group = init_on_loopback
    socket.gethostname = lambda: host
    socket.getaddrinfo = lambda name, *a, **k: resolve(
        "127.0.1.1" if name == host else name, *a, **k
    )
