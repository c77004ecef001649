"""torch.use_deterministic_algorithms, under which some CUDA kernels refuse to run."""

import warnings
from collections.abc import Callable

import torch

from ...errors import DeviceError
from ...places import torch_caller
from .operation import Operation
from .tables import NONDETERMINISTIC

# Ops that are nondeterministic only for some arguments, each with the test for those.
ONLY_IF: dict[str, Callable[[Operation], bool]] = {
    "_embedding_bag_backward": lambda call: call.argument("mode") == 2,  # max
    "_embedding_bag_dense_backward": lambda call: call.argument("mode") == 2,
    "bincount": lambda call: call.argument("weights") is not None,
    "histc": lambda call: call.inputs[0].is_floating_point(),
    "median": lambda call: call.argument("dim") is not None,
    "nanmedian": lambda call: call.argument("dim") is not None,
    "nll_loss2d_forward": lambda call: call.argument("reduction") != 0,  # none
    "scatter": lambda call: call.argument("reduce") == "multiply" and len(call.inputs) > 2,
    "scatter_reduce": lambda call: call.argument("reduce") == "prod",
}


def check(call: Operation) -> None:
    if call.name not in NONDETERMINISTIC or not torch.are_deterministic_algorithms_enabled():
        return
    if call.name in ONLY_IF and not ONLY_IF[call.name](call):
        return
    message = (
        f"{NONDETERMINISTIC[call.name]} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise DeviceError(message, "deterministic")
    warnings.warn_explicit(message, UserWarning, *torch_caller())
