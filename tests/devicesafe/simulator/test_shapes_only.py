"""Large tensors keep their shapes, devices, dtypes and memory, and take no RAM."""

import copy
import io
import pickle
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from devicesafe import DeviceError, virtual_gpus
from devicesafe.simulator.events import ValueAssumed, stream
from devicesafe.simulator.shapes.hollow import lacks_values
from devicesafe.simulator.shapes.session import shapes_only


@pytest.fixture
def assumed():
    """Runs the test on shapes alone, and lists what is assumed in it."""
    found = []

    def on_assumption(event: ValueAssumed):
        found.append(event.what)

    listener = SimpleNamespace(on_assumption=on_assumption)
    with virtual_gpus(2), shapes_only(), stream.listening(listener):
        yield found


def large(*shape, **options):
    return torch.randn(shape or (512, 512), device="cuda", **options)


def test_a_model_larger_than_the_ram_trains_and_is_counted(assumed):
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False) for _ in range(8)))
    model = copy.deepcopy(model).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    model(large(4, 2**15)).square().mean().backward()
    optimizer.step()
    assert torch.cuda.memory_allocated() == 4 * 32 * 2**30  # weights, gradients and two moments
    assert psutil.Process().memory_info().rss - before < 2**28
    assert assumed == []


def test_token_ids_masks_and_counters_are_computed(assumed):
    tokens = torch.arange(2**18, device="cuda").view(4, -1)
    assert int((tokens % 4 == 0).sum()) == 2**16
    assert large(4, 2**16, 8)[tokens % 4 == 0].shape == (2**16, 8)
    assert float(torch.full((3,), 2.0).cuda().pow(2).sum()) == 12
    assert large().new_ones(2).tolist() == [1, 1]
    assert assumed == []


def test_stand_ins_pass_a_scripts_sanity_checks_and_are_announced(assumed):
    logits = large(1024, 512)
    loss = F.cross_entropy(logits, torch.zeros(1024, dtype=torch.long).cuda())
    assert loss.item() == 1
    assert assumed == ["1.0"]
    assert torch.isfinite(loss) and logits.isfinite().all() and not logits.isnan().any()
    assert (loss - loss).log().isfinite()
    assert torch.linalg.cholesky(-logits[:3, :3] @ logits[:3, :3].T).shape == (3, 3)
    assert len(logits.topk(2).indices.unique()) == 512  # so that a router uses every expert
    assert logits[logits > 0].shape == (1024 * 512,)
    assert assumed[-1] == "the shape [524288] from index"


def test_a_flag_has_values_again_once_it_is_overwritten(assumed):
    flag = large().sum()
    assert lacks_values(flag)
    assert flag.zero_().item() == 0
    assert assumed == []


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: large() @ large().to("cuda:1"), DeviceError, "same device"),
        (lambda: large() + torch.ones(512, 512), DeviceError, "same device"),
        (lambda: large() @ large().bfloat16(), RuntimeError, "dtype"),
        (lambda: F.conv2d(large(8, 8, 64, 64).half(), large(8, 8, 3, 3)), RuntimeError, "type"),
        (lambda: F.embedding(large(), large()), RuntimeError, "scalar type"),
        (lambda: large().long() @ large().long(), DeviceError, "not implemented"),
        (lambda: large() @ large(256, 512), RuntimeError, "cannot be multiplied"),
        (lambda: large().add_(large(512, 256)), RuntimeError, "must match"),
        (lambda: large().numpy(), DeviceError, "to numpy"),
    ],
)
def test_every_rule_still_applies(assumed, call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_full_gpu_raises():
    with virtual_gpus(1, memory="40GB"), shapes_only():
        kept = torch.empty(2**33, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            kept + 1


def test_a_saved_tensor_is_small_and_cannot_be_loaded_by_a_real_run():
    file = io.BytesIO()
    with virtual_gpus(2), shapes_only():
        torch.save({"weight": large(2**15, 2**15), "loss": large().sum()}, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), "cuda:1")
        assert (loaded["weight"].shape, loaded["weight"].device.index) == ((2**15, 2**15), 1)
        assert lacks_values(loaded["weight"]) and lacks_values(loaded["loss"])
    assert len(file.getvalue()) < 10_000
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()), "cpu")
    with pytest.raises(RuntimeError, match="--shapes-only"):
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)


def test_real_weights_are_loaded_without_taking_ram(tmp_path):
    from safetensors.torch import load_file

    torch.save({"weight": torch.ones(2**12, 2**13), "count": torch.tensor(7)}, tmp_path / "real.pt")
    with virtual_gpus(1), shapes_only():
        import safetensors.torch

        before, layer = psutil.Process().memory_info().rss, nn.Linear(2**13, 2**12, bias=False)
        state = torch.load(tmp_path / "real.pt")
        assert state.pop("count") == 7
        layer.load_state_dict({"weight": state["weight"].half()})
        safetensors.torch.save_file(
            layer.state_dict() | {"n": torch.tensor(3)}, tmp_path / "hollow"
        )
        loaded = load_file(tmp_path / "hollow", device="cuda:0")
        assert (loaded["weight"].shape, int(loaded["n"])) == ((2**12, 2**13), 3)
        assert psutil.Process().memory_info().rss - before < 2**26
