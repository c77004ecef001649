"""The sample calls that torch's own tests make to each op and module."""

import contextlib
import copy
import hashlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
# These compile a kernel from a string, or need a card that the null driver does not imitate.
LEFT_OUT = ("jiterator", "torch._scaled_mm", "torch.ops.aten._flash", "torch.ops.aten._efficient")
LEFT_OUT += ("linalg.ldl_factor",)  # its host code loops for ever on pivots that no kernel wrote


class Sample(NamedTuple):
    name: str
    build: Callable  # from a device to the function or module
    args: tuple
    kwargs: dict
    main: bool  # in the op's usual dtype, and so run in every variant
    settings: object = None  # a module's constructor arguments

    @property
    def operands(self):
        return tensors((self.args, self.kwargs))

    @property
    def key(self):
        """Names the call by its content, since each release of torch lists other samples."""
        text = repr(tree_map(_outline, (self.args, self.kwargs, self.settings)))
        return f"{self.name} {hashlib.sha1(text.encode()).hexdigest()[:6]}"


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def quick_seeding():
    """torch.manual_seed formats a stack for each kind of device, which would triple our time."""
    return mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed)


def subjects():
    """Each op's and module's name, with the function that makes its samples.

    That takes how many to make in the usual dtype, and how many in each other one.
    """
    # Imported late, because it takes ten seconds and changes global settings.
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    found = {op.full_name: partial(_of_op, op) for op in op_db}
    found |= {info.name: partial(_of_module, info) for info in module_db}
    return {name: found[name] for name in sorted(found) if not name.startswith(LEFT_OUT)}


def _of_op(op, many=6, few=2):
    usual = next(
        d for d in (torch.float32, torch.int64, *DTYPES) if d in op.dtypes or not op.dtypes
    )
    for dtype in DTYPES:
        grad = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
        make = partial(op.sample_inputs, "cpu", dtype, grad)
        for sample in _spread(make, many if dtype == usual else few):
            args = (sample.input, *sample.args)
            settings = dtype  # the arguments of a factory need not show it
            yield Sample(
                op.full_name, lambda _: op.op, args, sample.kwargs, dtype == usual, settings
            )
            if op.inplace_variant and dtype == usual and not sample.broadcasts_input:
                args = tree_map(lambda a: a.detach() if torch.is_tensor(a) else a, args)
                name = f"{op.full_name} in place"
                yield Sample(name, lambda _: op.inplace_variant, args, sample.kwargs, True)


def _of_module(info, many=6, few=2):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": True}
        main = dtype == torch.float32
        make = partial(info.module_inputs_func, info, **options)
        for sample in _spread(make, many if main else few):
            given, call = sample.constructor_input, sample.forward_input

            def build(device, given=given, dtype=dtype):
                args, kwargs = copy.deepcopy((given.args, given.kwargs))
                return info.module_cls(*args, **kwargs).to(device, dtype)

            if call:
                yield Sample(
                    info.name, build, call.args, call.kwargs, main, (given.args, given.kwargs)
                )


def _spread(make, count):
    """Some of the samples, from all over the first few dozen."""
    torch.manual_seed(0)
    made = []
    with contextlib.suppress(Exception):  # many ops have no samples for some dtype
        made = list(itertools.islice(make(), min(2 * count**2, 60))) if count else []
    picks = {(2 * number + 1) * len(made) // (2 * count) for number in range(count)}
    return [made[pick] for pick in sorted(picks) if made]


def _outline(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype, value.layout, value.requires_grad
    plain = bool | int | float | complex | str | slice | torch.dtype | torch.memory_format | None
    return value if isinstance(value, plain) else type(value).__name__
