"""The null driver runs torch's own checks, and refuses what CUDA and NCCL refuse."""

import sys

from running import run

ONE_PROCESS = """
import pytest, torch

assert torch.cuda.device_count() == torch._C._cuda_getDeviceCount() == 2
assert torch.cuda.get_device_properties(0).pci_bus_id == 3
values = torch.arange(4.0)
assert values.cuda(0).to("cuda:1").tolist() == values.tolist()
assert values.pin_memory().is_pinned() and not values.is_pinned()
with pytest.raises(RuntimeError, match="same device"):
    values.cuda(0) + values.cuda(1)
with pytest.raises(RuntimeError, match="invalid device ordinal"):
    values.cuda(2)
layer = torch.nn.Linear(4, 4).cuda()
with torch.autocast("cuda"):
    output = layer(values.cuda()[None])
assert (output.dtype, output.erfinv().device) == (torch.float16, torch.device("cuda:0"))
output.sum().backward()
assert layer.weight.grad.is_cuda
import os; os._exit(0)  # autograd's thread can abort an interpreter that exits right after backward
"""
RANKS = """
import os, torch, torch.distributed as dist

rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
dist.init_process_group("nccl", device_id=device)
own, both = torch.tensor([rank + 1.0]).to(device), torch.empty(2, device=device)
dist.all_gather_into_tensor(both, own)
dist.broadcast(own, src=1, group=dist.new_group([0, 1]))
assert (both.tolist(), own.tolist()) == ([1, 2], [2])
dist.destroy_process_group()
"""


def two_ranks(script):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    return [sys.executable, "-m", *launcher, sys.executable, "-c", script]


def test_copies_are_real_and_torch_checks_devices(null_gpus):
    run([sys.executable, "-c", ONE_PROCESS], env=null_gpus | {"CUDA_VISIBLE_DEVICES": "3,1"})


def test_nccl_moves_bytes_between_ranks(null_gpus):
    run(two_ranks(RANKS), env=null_gpus)


def test_nccl_refuses_two_ranks_on_one_gpu(null_gpus):
    done = run(two_ranks(RANKS), status=1, env=null_gpus | {"NULL_GPUS": "1"})
    assert "invalid usage" in done.stderr
    assert "Duplicate GPU detected" in done.stderr
