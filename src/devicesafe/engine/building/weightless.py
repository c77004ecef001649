"""Builds a network without its large weights. Under fsdp, all ranks but the first do that.

They get their shards from rank 0, so a node needs the RAM for one network and not for one per GPU.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..training.devices.layout import Layout
from ..training.strategies.first_rank import other_tensors

P = ParamSpec("P")
T = TypeVar("T")
LARGE = 2**16  # elements
DRAWS = {"rand", "randn", "randint", "randperm", "multinomial", "normal", "bernoulli"}
READS = {"item", "tolist", "numpy", "__int__", "__float__", "__index__", "__bool__"}
_is_asked = ContextVar("weightless", default=False)


@contextlib.contextmanager
def weights_from_rank_0(layout: Layout) -> Iterator[None]:
    """In the block, this rank builds the objective without its weights, if it can get them."""
    token = _is_asked.set(layout.strategy == "fsdp" and layout.rank > 0)
    warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # from a checkpoint
    try:
        yield
    finally:
        _is_asked.reset(token)


def weightless_if_asked(build: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(build)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(build, *args, **kwargs)
        return build_weightless(call) if _is_asked.get() else call()

    return wrapped


def build_weightless(build: Callable[[], T]) -> T:
    """Falls back on the whole network if building it needs the weights' values."""
    watch = _Weightless()
    register: Any = nn.modules.module.register_module_parameter_registration_hook
    try:
        with register(watch.on_parameter), watch:
            built = build()
    except Exception:
        if not watch.replaced:
            raise
    else:
        others = other_tensors(built) if isinstance(built, nn.Module) else []
        if not (watch.reads_a_draw or any(tensor.is_meta for tensor in others)):
            return built
    return build()


class _Weightless(TorchFunctionMode):
    """Puts each large parameter on the meta device, before its layer initialises it.

    Later random numbers then differ from rank 0's. That is mended for tensors, but not for numbers
    that have been read into Python.
    """

    def __init__(self) -> None:
        self.stand_ins: WeakIdKeyDictionary = WeakIdKeyDictionary()  # so that ties are kept
        self.replaced = self.reads_a_draw = False
        self.drawn: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def on_parameter(self, layer: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        if type(weight) is not nn.Parameter or weight.is_meta or weight.numel() < LARGE:
            return None
        if weight not in self.stand_ins:
            stand_in = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            vars(stand_in).update(vars(weight))
            self.stand_ins[weight], self.replaced = stand_in, True
        return self.stand_ins[weight]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        is_from_a_draw = any(isinstance(arg, Tensor) and arg in self.drawn for arg in args)
        self.reads_a_draw |= is_from_a_draw and name in READS
        if is_from_a_draw or (name in DRAWS and self.replaced):
            for each in result if isinstance(result, tuple) else (result,):
                if isinstance(each, Tensor):
                    self.drawn[each] = True
        return result
