"""Flattens an optimizer's weights or gradients, and puts the ranks' shards together again."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import original
from ..simulator.placement import is_wrapper, unsimulated

_shape_and_offset = "torch.distributed.tensor._utils:compute_local_shape_and_global_offset"


class Part(NamedTuple):
    """Where a rank's values belong in a parameter."""

    shape: tuple[int, ...]
    offset: tuple[int, ...] | None = None  # of a DTensor's shard
    is_flat_shard: bool = False  # FSDP1's, which follow each other in the order of the ranks

    @property
    def is_shard(self) -> bool:
        return self.is_flat_shard or self.offset is not None


class Flat(NamedTuple):
    values: Tensor
    parts: list[Part]

    def split(self) -> list[Tensor]:
        return list(self.values.split([math.prod(part.shape) for part in self.parts]))


def local(tensor: Any) -> Tensor:
    """This rank's values, as real numbers. Call it while `unsimulated`."""
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def part_of(weight: Any) -> Part:
    with unsimulated():
        shape = tuple(local(weight).shape)
        if is_wrapper(weight) and hasattr(weight, "placements") and shape != weight.shape:
            where = original(_shape_and_offset)(weight.shape, weight.device_mesh, weight.placements)
            return Part(shape, tuple(where[1]))
    is_flat = getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False)
    return Part(shape, None, is_flat)


def flatten(tensors: list[Any], parts: list[Part]) -> Flat:
    """A gradient that is None counts as zeros."""
    with unsimulated():
        rows = [
            torch.zeros(math.prod(part.shape), device="cpu")
            if tensor is None
            else local(tensor).to_dense().reshape(-1).float()
            for tensor, part in zip(tensors, parts, strict=True)
        ]
        return Flat(torch.cat(rows).float(), parts)


def assemble(ranks: list[Flat], like: list[Part]) -> Flat | None:
    """The whole tensors, from each rank's parts. None if they do not make up those in `like`."""
    if ranks[0].parts == like and (len(ranks) == 1 or not any(p.is_shard for p in like)):
        return ranks[0]
    if any(len(flat.parts) != len(like) for flat in ranks):
        return None
    wholes = []
    with unsimulated():
        by_tensor = zip(*(zip(f.split(), f.parts, strict=True) for f in ranks), strict=True)
        for pieces, target in zip(by_tensor, like, strict=True):
            size, (first, part) = math.prod(target.shape), pieces[0]
            if part.offset is not None:
                whole = torch.full(target.shape, math.nan, dtype=torch.float32, device="cpu")
                for values, (shape, offset, _) in pieces:
                    box = tuple(
                        slice(at, at + n) for at, n in zip(offset or (), shape, strict=False)
                    )
                    whole[box] = values.view(shape)
            else:
                whole = torch.cat([v for v, _ in pieces])[:size] if part.is_flat_shard else first
            if whole.numel() != size:
                return None
            wholes.append(whole.reshape(-1))
        return Flat(torch.cat(wholes), like)


def overwrite(tensors: list[Any], flat: Flat) -> None:
    with unsimulated():
        for tensor, values, part in zip(tensors, flat.split(), flat.parts, strict=True):
            if tensor is not None and tensor.layout is torch.strided:
                local(tensor).data.copy_(values.view(part.shape))


def is_equal(one: Flat, other: Flat) -> bool:
    with unsimulated():
        return torch.equal(one.values, other.values)
