"""Virtual GPUs follow CUDA's rules, compute what the CPU does, and leave nothing behind."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

from devicesafe import CannotSimulate, DeviceError, virtual_gpus


@pytest.fixture
def gpus():
    with virtual_gpus(4, record=True) as simulation:
        yield simulation


def on(device, *shape):
    return torch.ones(shape or (3,), device=device)


def assign_gradient(x):
    x.requires_grad_().grad = on("cpu")


def assign_at_cpu_index(x):
    x[torch.tensor([0, 1])] = 2.0
    return x


REFUSED = {
    "a CPU operand": lambda x: x + on("cpu"),
    "another GPU": lambda x: x * on("cuda:0"),
    "another GPU's scalar": lambda x: x * on("cuda:0").sum(),
    "a write to a CPU scalar": lambda x: torch.tensor(0.0).add_(x.sum()),
    "a stack with a CPU scalar": lambda x: torch.stack([x.sum(), torch.tensor(0.0)]),
    "GPU indices into the CPU": lambda x: on("cpu")[x.long()],
    "CPU indices in index_fill": lambda x: x.index_fill(0, torch.tensor([0]), 1.0),
    "numpy": lambda x: np.asarray(x),
    "integer matmul": lambda x: x.long()[None] @ x.long()[:, None],
    "a legacy cast": lambda x: torch.FloatTensor(x),
    "a legacy constructor": lambda x: x + torch.Tensor([1, 2, 3]),
    "a CPU generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a missing GPU": lambda x: x.to("cuda:4"),
    "a CPU gradient": assign_gradient,
    "a mixed meshgrid": lambda x: torch.meshgrid(x, on("cpu"), indexing="ij"),
}
ALLOWED = {
    "a CPU scalar": lambda x: x * torch.tensor(2.0),
    "CPU indices": lambda x: x[torch.tensor([0, 1])],
    "assignment at CPU indices": assign_at_cpu_index,
    "copy_": lambda x: x.copy_(on("cpu")),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "type_as": lambda x: on("cpu").type_as(x),
    "Module.to(tensor)": lambda x: nn.Linear(3, 3).to(x)(x),
    "a lazy module": lambda x: nn.LazyBatchNorm1d().to(x.device)(x.expand(2, 3)),
    "deepcopy": copy.deepcopy,
    "a view": lambda x: x[1:].view(-1, 1),
    "a GPU generator": lambda x: x.normal_(generator=torch.Generator(x.device)),
    "torch.compile, run eagerly": lambda x: torch.compile(lambda y: y + 1)(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses(gpus, name):
    with pytest.raises(DeviceError):
        REFUSED[name](on("cuda:1"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ALLOWED)
def test_allows(gpus, name, mode):
    with mode():
        assert ALLOWED[name](on("cuda:1")).device == torch.device("cuda:1")


def test_gradients_return_across_moves(gpus):
    weight = on("cpu").requires_grad_()
    (weight.cuda(1) * 2).to("cuda:2").sum().backward()
    assert weight.grad.is_cpu
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_custom_backward_must_return_gradients_on_the_inputs_device(gpus):
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient.cpu())

    with pytest.raises(DeviceError, match="ForgetfulBackward returned an invalid gradient"):
        Forgetful.apply(on("cuda:1").requires_grad_()).sum().backward()


def test_checkpoints_remember_their_device(gpus):
    file = io.BytesIO()
    torch.save(on("cuda:2"), file)
    for location, expected in ((None, "cuda:2"), ("cpu", "cpu"), ("cuda:1", "cuda:1")):
        file.seek(0)
        assert str(torch.load(file, location, weights_only=True).device) == expected


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_data_parallel_trains_like_the_cpu(options):
    def train(model, device):
        optimizer = torch.optim.Adam(model.parameters(), **options)
        for batch in batches:
            optimizer.zero_grad()
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
        return [parameter.cpu() for parameter in model.parameters()]

    torch.manual_seed(0)
    batches = torch.randn(19, 4).split(8)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    expected = train(copy.deepcopy(model), "cpu")
    devices = set()
    model.register_forward_hook(lambda layer, args, output: devices.add(output.device.index))
    with virtual_gpus(4):
        trained = train(nn.DataParallel(model.cuda()), "cuda")
    assert devices == {0, 1, 2, 3}
    torch.testing.assert_close(trained, expected, atol=1e-5, rtol=0)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_compiled_earlier_raises_no_alarm():
    @torch.jit.script
    def shifted(x, shift):
        return x + torch.ones(3, device=x.device) + shift.to(x.device)

    with virtual_gpus(2):
        assert shifted(on("cuda:1"), on("cpu")).device == torch.device("cuda:1")


def test_autocast_applies_to_gpu_tensors_only(gpus):
    with torch.autocast("cuda", torch.bfloat16):
        assert (on("cuda", 2, 2) @ on("cuda", 2, 2)).dtype == torch.bfloat16
        assert (on("cpu", 2, 2) @ on("cpu", 2, 2)).dtype == torch.float32


WAITS = {
    "item": (lambda x: x.sum().item(), 1),
    "bool": (lambda x: bool(x[0]), 1),
    "tolist": (lambda x: x.tolist(), 1),
    "cpu": (lambda x: x.cpu(), 1),
    "nonzero": (lambda x: x.nonzero(), 1),
    "mask": (lambda x: x[x > 0], 1),
    "upload": (lambda x: on("cpu").cuda(), 1),
    "literal": (lambda x: torch.tensor([1.0], device=x.device), 1),
    "copy_": (lambda x: x.copy_(on("cpu")), 1),
    "synchronize": (lambda x: torch.cuda.synchronize(), 1),
    "non-blocking upload": (lambda x: on("cpu").to(x.device, non_blocking=True), 0),
    "between GPUs": (lambda x: x.to("cuda:2"), 0),
    "arithmetic": (lambda x: (x * 2).sum(), 0),
    "one_hot": (lambda x: nn.functional.one_hot(x.long(), 3), 0),
    "a CPU item": (lambda x: on("cpu").sum().item(), 0),
}


@pytest.mark.parametrize("name", WAITS)
def test_records_where_the_host_would_wait(gpus, name):
    action, count = WAITS[name]
    action(on("cuda:1"))
    place = (__file__, action.__code__.co_firstlineno)
    assert [(wait.file, wait.line) for wait in gpus.synchronisations] == [place] * count


def test_records_nothing_unless_asked():
    with virtual_gpus(1) as simulation:
        on("cuda").sum().item()
    assert simulation.synchronisations == []


@pytest.mark.parametrize(
    "action",
    [
        lambda: torch.ops.aten._thnn_fused_gru_cell(*[on("cuda", 1, 3)] * 3),
        lambda: torch.cuda.CUDAGraph(),
        lambda: torch.cuda.current_blas_handle(),
    ],
)
def test_says_what_it_cannot_simulate(gpus, action):
    with pytest.raises(CannotSimulate):
        action()


def test_blocks_nest():
    with virtual_gpus(4):
        with virtual_gpus(2):
            assert torch.cuda.device_count() == 2
        assert on("cuda:3").is_cuda


def test_leaves_nothing_patched():
    def patchable():
        owners = (torch, torch._C, torch.Tensor, torch.cuda, torch.accelerator, torch.distributed)
        owners += (torch.UntypedStorage, torch.cuda.random, torch.cuda.memory, torch.version)
        return [dict(vars(owner)) for owner in (*owners, threading.Thread)]

    with virtual_gpus(1):  # the first block imports modules, which adds names
        pass
    before = patchable()
    with pytest.raises(DeviceError), virtual_gpus(2):
        survivor = on("cuda:1")
        survivor + on("cpu")
    assert patchable() == before
    assert (survivor + on("cpu")).is_cpu
    autocast_kernel = torch._C._dispatch_dump("aten::mm").partition("AutocastCUDA")[2][:200]
    assert ".py:" not in autocast_kernel  # it is torch's C++ kernel again
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch._C._len_torch_function_stack() == 0
