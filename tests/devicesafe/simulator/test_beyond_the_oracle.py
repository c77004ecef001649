"""What the null driver cannot show: values, cuDNN, cuFFT, and the start of a process."""

import inspect
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm
from torch.utils.checkpoint import checkpoint

from devicesafe import CannotSimulate, DeviceError, virtual_gpus


@pytest.fixture
def gpus():
    with virtual_gpus(4) as simulation:
        yield simulation


def test_each_gpu_draws_its_own_numbers(gpus):
    def draws(*devices):
        torch.manual_seed(0)
        return [torch.rand(4, device=device).tolist() for device in devices]

    cpu, first, again, second = draws("cpu", "cuda:0", "cuda:0", "cuda:1")
    assert first == second  # one seed, as on CUDA
    assert cpu not in (first, again)
    assert first != again
    assert draws("cuda:1", "cuda:0", "cpu") == [second, first, cpu]
    own = torch.Generator("cuda").manual_seed(0)
    assert [torch.rand(4, device="cuda", generator=own).tolist() for _ in "12"] == [first, again]


def test_a_saved_state_repeats_the_draws(gpus):
    state = torch.cuda.get_rng_state()
    first = torch.randn(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.randn(4, device="cuda").equal(first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(gpus, reentrant):
    x = torch.ones(100, device="cuda:1", requires_grad=True)
    output = checkpoint(lambda t: nn.functional.dropout(t) * t, x, use_reentrant=reentrant)
    output.sum().backward()
    assert x.grad.equal(2 * output)


def test_autocast_sums_in_float32(gpus):
    x = torch.ones(512, 256, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert (x @ torch.eye(256, device="cuda")).pow(2).sum().item() == 512 * 256


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(3, 4, 3), (2, 3, 6, 6)),
        (lambda: nn.Linear(6, 4), (5, 6)),
        (lambda: nn.AvgPool3d(2), (1, 2, 4, 4, 4)),  # the CPU has no 16-bit kernel
        (lambda: nn.BatchNorm2d(3), (2, 3, 4, 4)),
    ],
)
def test_16_bit_results_equal_rounded_float32_results(gpus, make, shape, dtype):
    def results(module, x):
        output = module(x.requires_grad_())
        output.backward(torch.ones_like(output).tril())
        return [output, x.grad, *(p.grad for p in module.parameters()), *module.buffers()]

    torch.manual_seed(0)
    narrow, wide, x = make().to(dtype), make(), torch.randn(shape).to(dtype)
    wide.load_state_dict(narrow.state_dict())
    expected = [t.to(dtype) if t.is_floating_point() else t for t in results(wide, x.float())]
    found = [t.cpu() for t in results(narrow.cuda(), x.cuda())]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_half_precision_fft_takes_only_powers_of_two(gpus):
    x = torch.randn(3, 8).half()
    spectrum = torch.fft.rfft(x.cuda())
    assert spectrum.dtype == torch.complex32
    torch.testing.assert_close(torch.fft.irfft(spectrum).cpu(), x, atol=4e-3, rtol=0)
    assert torch.fft.rfft(x[:, :6].cuda(), n=8).shape == (3, 5)
    for transform in (torch.fft.rfft2, lambda t: torch.fft.rfft(t, n=6)):
        with pytest.raises(DeviceError, match="powers of two"):
            transform(x.cuda())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnn_limits_recurrent_layers(gpus, kind):
    layer, x = kind(4, 4).cuda(), torch.ones(3, 2, 4, device="cuda", requires_grad=True)
    state = torch.ones(1, 4, 2, device="cuda").mT
    state = (state, state) if kind is nn.LSTM else state

    def twice():
        (gradient,) = torch.autograd.grad(layer.train()(x)[0].sum(), x, create_graph=True)
        gradient.sum().backward()

    refused = {
        "training mode": lambda: layer.eval()(x)[0].sum().backward(),
        "hx is not contiguous": lambda: layer(x, state),
        "Double backwards": twice,
    }
    for message, action in refused.items():
        with pytest.raises(DeviceError, match=message):
            action()
        with torch.backends.cudnn.flags(enabled=False):
            action()
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x)[0].dtype == torch.float16


def test_memory_follows_live_tensors(gpus):
    small = torch.ones(3, device="cuda:1")
    large = torch.ones(1024, 256).to("cuda:1")
    view = large[:1]
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [0, 512 + 2**20]
    del large, view
    assert torch.cuda.memory_allocated(small.device) == 512
    assert torch.cuda.max_memory_allocated(1) == 512 + 2**20
    torch.cuda.reset_peak_memory_stats(1)
    assert torch.cuda.max_memory_allocated(1) == 512


def test_dropout_keeps_a_byte_for_each_value(gpus):
    x = torch.ones(2**16, device="cuda", requires_grad=True)
    dropped = nn.functional.dropout(x)
    assert torch.cuda.memory_allocated() == x.nbytes + dropped.nbytes + x.numel()


def test_autocast_casts_a_weight_once_in_each_block(gpus):
    weight = torch.eye(256, device="cuda", requires_grad=True)
    for value in 1, 2:
        with torch.autocast("cuda"):
            x = torch.ones(1, 256, device="cuda") @ weight @ weight @ weight
        assert x.unique().item() == value**3
        assert torch.cuda.memory_allocated() < 2 * weight.nbytes
        weight.data *= 2


def test_a_sum_over_rows_takes_scratch_memory(gpus):
    rows = torch.ones(4096, 512, device="cuda")
    rows.sum(1)
    assert torch.cuda.max_memory_allocated() < rows.nbytes + 2**20
    total = rows.sum(0)
    assert torch.cuda.memory_allocated() == rows.nbytes + total.nbytes
    assert torch.cuda.max_memory_allocated() == 3 * rows.nbytes + total.nbytes


def test_a_subclass_may_name_a_gpu_in_its_torch_function(gpus):
    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return torch.ones(2, device="cuda:1").add(result) if func is torch.neg else result

    shifted = torch.neg(torch.ones(2, device="cuda:1").as_subclass(Shifted))
    assert shifted.tolist() == [0, 0]
    assert shifted.device == torch.device("cuda:1")


@pytest.mark.parametrize(("value", "count"), [("2,3", 2), ("1", 1), ("1,9,2", 1), ("", 0)])
def test_a_script_may_hide_gpus_until_cuda_starts(gpus, monkeypatch, value, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert torch.cuda.device_count() == count
    assert torch.cuda.is_available() == (count > 0)
    with pytest.raises(DeviceError):
        torch.ones(1, device=count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert torch.cuda.device_count() == count


@pytest.mark.parametrize(
    "transfer",
    [
        lambda x: comm.broadcast(x, [0, 4]),
        lambda x: comm.broadcast_coalesced([x], [0, 4]),
        lambda x: comm.scatter(x, [0, 4]),
        lambda x: comm.gather([x, x], destination=4),
        lambda x: comm.reduce_add_coalesced([[x]], destination=4),
    ],
)
def test_no_transfer_reaches_a_gpu_that_is_not_there(gpus, transfer):
    with pytest.raises(DeviceError, match="invalid device ordinal 4"):
        transfer(torch.ones(4, 4, device="cuda"))


def test_hiding_real_gpus_hides_no_virtual_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with virtual_gpus(3):
        assert torch.cuda.device_count() == 3


@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_a_cuda_type_may_be_the_default(gpus):
    try:
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")
    assert torch.ones(1).type() == "torch.FloatTensor"


def test_seeding_does_not_start_cuda(gpus):
    torch.manual_seed(1)
    assert not torch.cuda.is_initialized()
    torch.ones(1, device="cuda")
    assert torch.cuda.is_initialized()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_saves_and_loads(gpus):
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device="cuda")
    for compiled in (torch.jit.script(layer), torch.jit.trace(layer, x)):
        torch.jit.save(compiled, file := io.BytesIO())
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
        torch.testing.assert_close(loaded(x), layer(x))


def test_export_works_on_the_cpu_and_is_refused_on_a_gpu(gpus):
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
    with pytest.raises(CannotSimulate):
        torch.export.export(layer.cuda(), (x.cuda(),))


def public_callables():
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                yield pytest.param(module, name, id=f"{module.__name__}.{name}")


ARGUMENTS = {
    "fn": lambda: torch.neg,
    "fraction": lambda: 0.5,
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
    "obj": lambda: torch.ones(1, device="cuda"),
    "stream": lambda: torch.cuda.Stream(),
    "streams": lambda: [torch.cuda.Stream()],
    "inputs": lambda: [torch.ones(1, device="cuda")],
}


@pytest.mark.parametrize(("module", "name"), list(public_callables()))
def test_each_public_name_works_or_says_that_it_cannot(gpus, module, name):
    function = getattr(module, name)
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    needed += [p.name for p in parameters if p.kind == p.VAR_POSITIONAL and p.name in ARGUMENTS]
    torch.cuda.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*(ARGUMENTS.get(parameter, int)() for parameter in needed))
    except CannotSimulate as error:
        assert "\n" not in str(error)
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream())
    assert torch.ones(1, device="cuda").is_cuda
