"""torch.use_deterministic_algorithms, under which some CUDA kernels refuse to run."""

import warnings
from collections.abc import Callable

import torch

from ...errors import DeviceError
from ...places import torch_caller
from .operation import Operation
from .tables import NONDETERMINISTIC as TODAY

# The table is from torch 2.16, in which these kernels have a deterministic form.
UNTIL_2_16 = {
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "median": "median CUDA with indices output",
    "nanmedian": "median CUDA with indices output",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
}
NONDETERMINISTIC = TODAY | (UNTIL_2_16 if torch.__version__ < (2, 16) else {})  # type: ignore[operator]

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
