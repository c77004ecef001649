"""Under fsdp, gives rank 0's values to the ranks that have built the network without them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..devices.group import Group


def lacks_weights(module: nn.Module) -> bool:
    return any(weight.is_meta for weight in module.parameters())


def other_tensors(module: nn.Module) -> list[Tensor]:
    """Its buffers, and the tensors in its plain attributes."""
    values = tree_leaves([vars(layer) | {"_modules": None} for layer in module.modules()])
    tensors = (value for value in values if isinstance(value, Tensor))
    return [t for t in tensors if not (isinstance(t, nn.Parameter) or nn.parameter.is_lazy(t))]


def take_other_tensors(module: nn.Module, group: Group) -> None:
    """They may be random, and the ranks' generators have differed since the first large weight."""
    own = [t for t in other_tensors(module) if t.layout == torch.strided and all(t.stride())]
    with torch.no_grad():
        for tensor, first in zip(own, group.broadcast([t.cpu() for t in own]), strict=True):
            tensor.copy_(first)


def whole_weight(weight: Tensor, device: torch.device) -> Tensor:
    """Rank 0's weight, on this rank's device. Every rank must call it."""
    if weight.is_meta:
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=device)
    else:
        whole = weight.detach().to(device).contiguous()
    dist.broadcast(whole, 0)
    return whole
