"""A user's tests, for the pytest plugin. Some must fail."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

GPUS = torch.cuda.device_count()


@pytest.fixture
def model():
    return torch.nn.Linear(2, 2).to("cuda:2")


@pytest.mark.virtual_gpus(3, memory="1MB")
def test_fixture_and_memory(model):
    assert model(torch.ones(2, device="cuda:2")).device == torch.device("cuda:2")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(2**20, device="cuda")


@pytest.mark.virtual_gpus
def test_stray_tensor():
    torch.ones(2).cuda() + torch.ones(2)


@pytest.mark.virtual_gpus
def test_plain_failure():
    assert torch.cuda.device_count() == 3


@pytest.mark.virtual_gpus
def test_graphs():
    torch.cuda.CUDAGraph()


def receive(rank, store):
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    dist.recv(torch.ones(1), 1 - rank)


@pytest.mark.virtual_gpus
def test_hang(tmp_path):
    mp.spawn(receive, (tmp_path / "store",), nprocs=2)


def test_unmarked():
    assert torch.cuda.device_count() == GPUS
