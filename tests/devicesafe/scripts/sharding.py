"""Shards a network in each of torch's ways, and compares with one process on the CPU.

It runs under torchrun, on two ranks or four. Arguments name the checks to run; the default is all.
"""

import copy
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

from devicesafe import DeviceError
from devicesafe.simulator.events import OpRan, stream

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPU = torch.device("cuda", RANK)
DATA = torch.randn(2, 8, 4, 8, generator=torch.Generator().manual_seed(1))  # alike on all ranks
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batches():
    return DATA.clone()


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, **options)


def train(model, inputs, optimizer=None, clip=True):
    optimizer = optimizer or adam(model)
    for batch in inputs:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


def my_share(rank=RANK, world=WORLD):
    return batches()[:, rank::world].cuda()


def whole(tensor):
    """Its values on the CPU, once it has shown itself to be on this rank's GPU."""
    assert tensor.device == GPU
    if isinstance(tensor, DTensor):
        assert tensor.to_local().device == GPU
        return whole(tensor.full_tensor())
    return tensor.detach().cpu()


def assert_same(model, reference, within=1e-5):
    found = [whole(parameter) for parameter in model.parameters()]
    torch.testing.assert_close(found, list(reference.parameters()), atol=within, rtol=0)


def sharded(model, **options):
    for unit in model[1], model[3], model:
        fsdp.fully_shard(unit, **options)
    return model


def line():
    return init_device_mesh("cuda", (WORLD,))


def grid(*names):
    return init_device_mesh("cuda", (WORLD // 2, 2), mesh_dim_names=names)


@check
def groups():
    mesh = grid("outer", "inner")
    assert torch.cuda.current_device() == RANK
    assert mesh["inner"].mesh.tolist() == [RANK // 2 * 2, RANK // 2 * 2 + 1]
    for group in dist.group.WORLD, mesh.get_group("inner"), mesh._flatten().get_group():
        assert dist.get_backend(group) in ("nccl", "undefined")
        assert group._get_backend_name() == "nccl"
        assert group._device_types == [torch.device("cuda")]
        is_bound = "BIND" in os.environ or torch.__version__ >= (2, 16)
        assert group.bound_device_id == (GPU if is_bound else None)
        dist.all_reduce(count := torch.ones(1, device="cuda"), group=group)
        assert count.item() == group.size()
        with pytest.raises(DeviceError, match="No backend type"):
            functional.all_reduce(torch.ones(1), "sum", group)
    assert dist.new_group(backend="gloo")._get_backend_name() == "gloo"
    dist.new_group([0])
    if "BIND" in os.environ:
        alone = dist.split_group(mesh.get_group("inner"), [[0], [1]])
        assert dist.get_process_group_ranks(alone) == [RANK]
    dist.barrier()


@check
def fully_shard():
    model = sharded(network())
    assert_same(train(model, my_share()), train(network(), batches()))
    assert model[1].weight.grad.device == GPU
    assert model[1].weight.cpu().to_local().device.type == "cpu"
    stray = network()
    stray[2].register_forward_hook(lambda layer, inputs, output: output + torch.ones(16))
    with pytest.raises(DeviceError, match=f"{GPU} and cpu"):
        sharded(stray)(my_share()[0])


@check
def mixed_precision():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = sharded(network(), mp_policy=policy)
    assert_same(train(model, my_share()), train(network(), batches()), within=2e-3)
    assert model(my_share()[0]).dtype == torch.bfloat16


@check
def cpu_offload():
    model = sharded(network(), offload_policy=fsdp.CPUOffloadPolicy())
    train(model, my_share(), clip=False)
    assert {(p.device.type, p.grad.device.type) for p in model.parameters()} == {("cpu", "cpu")}
    found = [whole(parameter.cuda()) for parameter in model.parameters()]
    torch.testing.assert_close(found, list(train(network(), batches(), clip=False).parameters()))


@check
def hybrid_with_accumulation():
    model, reference = sharded(network(), mesh=grid("replicate", "shard")), network()
    for number, batch in enumerate(my_share()):
        model.set_requires_gradient_sync(number == 1)
        model(batch).square().mean().backward()
        reference(batches()[number]).square().mean().backward()
    found = [whole(parameter.grad) for parameter in model.parameters()]
    torch.testing.assert_close(found, [parameter.grad for parameter in reference.parameters()])


@check
def gradients_that_add_up():
    model, reference = fsdp.fully_shard(network()), network()
    model.set_gradient_divide_factor(0.5)  # NCCL multiplies as it reduces
    model(my_share()[0]).square().sum().backward()
    reference(batches()[0]).square().sum().backward()
    torch.testing.assert_close(whole(model[3].bias.grad), 2 * reference[3].bias.grad)


@check
def meta_initialisation():
    with torch.device("meta"):
        model = network()
    sharded(model).to_empty(device="cuda")
    model[1].reset_parameters()
    assert whole(model[1].weight).unique().numel() == 8 * 16  # each shard has its own numbers
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, {} if RANK else network().state_dict(), options=options)
    assert_same(train(model, my_share()), train(network(), batches()))


@check
def checkpoints():
    def state(model, optimizer):
        return dict(zip(("model", "adam"), states.get_state_dict(model, optimizer), strict=True))

    model = sharded(network())
    train(model, my_share()[:1], optimizer := adam(model))
    dcp.save(state(model, optimizer), checkpoint_id="now")
    host = dist.new_group(backend="gloo")
    dcp.async_save(state(model, optimizer), checkpoint_id="later", process_group=host).result()
    for folder in "now", "later":
        model = sharded(network())
        dcp.load(saved := state(model, optimizer := adam(model)), checkpoint_id=folder)
        states.set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["adam"]
        )
        assert_same(train(model, my_share()[1:], optimizer), train(network(), batches()))
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    gathered = states.get_model_state_dict(model, options=options)
    expected = {} if RANK else dict(train(network(), batches()).state_dict())
    torch.testing.assert_close(gathered, expected)


@check
def dtensors():
    mesh, values = line(), torch.arange(40.0).view(5, 8)
    before = torch.cuda.memory_allocated()
    large = torch.distributed.tensor.ones(1024, 256, device_mesh=mesh, placements=[Shard(0)])
    torch.cuda.reset_peak_memory_stats()
    large.mul_(2)
    assert torch.cuda.max_memory_allocated() - before <= 2**20 // WORLD
    rows = distribute_tensor(values, mesh, [Shard(0)])
    for placement in Shard(1), Replicate():
        assert whole(rows.redistribute(mesh, [placement])).equal(values)
    assert whole(rows.T @ rows).equal(values.T @ values)
    parts = DTensor.from_local(values.cuda(), mesh, [Partial()])
    assert whole(parts.redistribute(mesh, [Shard(0)])).equal(values * WORLD)
    with pytest.raises(DeviceError, match="same device"):
        rows + rows.cpu()


@check
def random_dtensors():
    torch.manual_seed(0)
    ones = distribute_tensor(torch.ones(WORLD, 64), line(), [Shard(0)])
    assert len(whole(F.dropout(ones)).unique(dim=0)) == WORLD
    copies = F.dropout(ones.redistribute(placements=[Replicate()])).to_local()
    stacked = whole(DTensor.from_local(copies[None], line(), [Shard(0)]))
    assert len(stacked.unique(dim=0)) == 1
    assert stacked.unique().tolist() == [0, 2]


@check
def tensor_and_data_parallel():
    mesh = grid("data", "tensor")
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "3": parallel.RowwiseParallel(),
    }
    model = sharded(parallel.parallelize_module(network(), mesh["tensor"], plan), mesh=mesh["data"])
    inputs = my_share(RANK // 2, WORLD // 2).chunk(2, dim=2)[RANK % 2]
    assert_same(train(model, inputs), train(network(), batches()))


@check
def loss_parallel():
    reference, inputs, labels = network()[1], batches()[0, 0], torch.tensor([0, 5, 10, 15])
    style = parallel.ColwiseParallel(use_local_output=False)
    head = parallel.parallelize_module(copy.deepcopy(reference), line(), style)
    with parallel.loss_parallel():
        F.cross_entropy(head(inputs.cuda()), labels.cuda()).backward()
    F.cross_entropy(reference(inputs), labels).backward()
    torch.testing.assert_close(whole(head.weight.grad), reference.weight.grad)
    with torch.inference_mode():
        torch.testing.assert_close(whole(head(inputs.cuda())), reference(inputs))


@check
def attention_by_heads():
    values = batches().transpose(1, 2).requires_grad_()
    heads = distribute_tensor(values.detach(), line(), [Shard(1)]).requires_grad_()
    for x in values, heads:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum().backward()
    torch.testing.assert_close(whole(heads.grad), values.grad)


@check
def functional_collectives():
    group, ranks = dist.group.WORLD, torch.arange(float(WORLD))
    mine = torch.full((WORLD,), float(RANK), device="cuda", requires_grad=True)
    assert whole(functional.all_reduce(mine, "avg", group)).equal(ranks.mean().expand(WORLD))
    assert whole(functional.reduce_scatter_tensor(mine, "sum", 0, group)).item() == ranks.sum()
    assert whole(functional.all_to_all_single(mine, None, None, group)).equal(ranks)
    assert whole(functional.broadcast(mine.detach(), 1, group)).equal(torch.ones(WORLD))
    gathered = functional.all_gather_tensor_autograd(mine, 0, group)
    assert whole(gathered).equal(ranks.repeat_interleave(WORLD))
    gathered.backward(torch.ones(WORLD**2, device="cuda"))
    assert whole(mine.grad).tolist() == [WORLD] * WORLD


@check
def each_collective_is_seen_once():
    seen, rows = [], distribute_tensor(torch.ones(4, 4), line(), [Shard(0)])

    def on_op(event: OpRan):
        seen.append(event.name)

    with stream.listening(SimpleNamespace(on_op=on_op)):
        rows.redistribute(placements=[Shard(1)]).full_tensor()
    collectives = [name for name in seen if "all" in name or "wait" in name]
    assert collectives[0] == "alltoall_base_"
    assert collectives[-1] == "wait_tensor"
    assert len([name for name in collectives if name != "wait_tensor"]) == 2


@check
def batched_collectives():
    after, before = (RANK + 1) % WORLD, (RANK - 1) % WORLD
    mine, first, second = (torch.full((2,), float(RANK), device="cuda") for _ in range(3))
    ring = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, first, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        dist.isend(mine, after)
        dist.irecv(second, before)
    manager.wait()
    assert first.tolist() == second.tolist() == [before] * 2
    with dist._coalescing_manager(device=GPU):
        dist.all_reduce(first, dist.ReduceOp.MAX)
        dist.all_reduce(second, dist.ReduceOp.MAX)
    assert first.tolist() == second.tolist() == [WORLD - 1] * 2
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(stacked := torch.empty(WORLD, 2, device="cuda"), mine)
    assert stacked.tolist() == [[rank] * 2 for rank in range(WORLD)]


@check
def pipeline():
    group, stage = grid("copies", "stages").get_group("stages"), RANK % 2
    reference, batch = network(), batches()[0]
    F.mse_loss(reference(batch), batch).backward()
    layers = slice(2 * stage, 2 * stage + 2)
    for schedule in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
        part = network()[layers].cuda()
        run = schedule(pipelining.PipelineStage(part, stage, 2, GPU, group=group), 4, F.mse_loss)
        run.step(target=batch.cuda()) if stage else run.step(batch.cuda())
        expected = [parameter.grad for parameter in reference[layers].parameters()]
        torch.testing.assert_close([whole(p.grad) for p in part.parameters()], expected)


@check
def zero_redundancy():
    model = DistributedDataParallel(network().cuda(), device_ids=[RANK])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3)
    assert_same(train(model, my_share(), optimizer), train(network(), batches()))
    optimizer.consolidate_state_dict()
    assert RANK or len(optimizer.state_dict()["state"]) == 6


@check
def join():
    model = DistributedDataParallel(network().cuda(), device_ids=[RANK])
    with Join([model], divide_by_initial_world_size=False):
        train(model, my_share()[: 1 if RANK else 2])
    assert_same(model, train(network(), [batches()[0], batches()[1, ::WORLD]]))


@check
def first_fsdp():
    policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    model = fsdp.FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=RANK)
    train(model, my_share(), clip=False)
    reference = train(network(), batches(), clip=False)
    found = {name: whole(value) for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(reference.state_dict()))
    with model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        dcp.save(shards := model.state_dict(), checkpoint_id="first")
        dcp.load(shards, checkpoint_id="first")
        model.load_state_dict(shards)
    with model.summon_full_params(model):
        assert_same(model, reference)


if __name__ == "__main__":
    if "BIND" in os.environ:  # otherwise the first mesh starts the default group
        dist.init_process_group(device_id=GPU)
        torch.cuda.set_device(GPU)
    line()
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name]()
        sys.stdout.write(f"rank {RANK} passed {name}\n")
    dist.destroy_process_group()
