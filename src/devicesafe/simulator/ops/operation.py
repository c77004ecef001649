"""One call of one of the dispatcher's ops."""

import functools
from typing import Any

import torch

from ..placement import tensors_in


class Operation:
    def __init__(self, op: Any, args: tuple, kwargs: dict) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name, self.exact_name, self.is_random, self._positions, writes = _describe(op)
        self.inputs = list(tensors_in((*args, *kwargs.values())))
        self.written = list(tensors_in(map(self.argument, writes)))

    def argument(self, name: str) -> Any:
        """The value of the argument with this name, or None if it was left out."""
        position = self._positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def arguments(self) -> dict[str, Any]:
        """The arguments that were given, by name."""
        return dict(zip(self._positions, self.args, strict=False)) | self.kwargs

    def by_position(self, arguments: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Turns what `arguments` has returned back into args and kwargs."""
        args = tuple(arguments.values())[: len(self.args)]
        return args, {name: arguments[name] for name in self.kwargs}


@functools.cache
def _describe(op: Any) -> tuple[str, str, bool, dict[str, int], list[str]]:
    """Reads an op's schema.

    Returns its out-of-place name, its exact name, whether it is random, its arguments' positions,
    and the arguments that it writes to.
    """
    arguments = op._schema.arguments
    name = op._schema.name.split("::")[1]
    return (
        name if name.endswith("__") else name.removesuffix("_"),
        name,
        torch.Tag.nondeterministic_seeded in op.tags,
        {argument.name: position for position, argument in enumerate(arguments)},
        [a.name for a in arguments if a.alias_info and a.alias_info.is_write],
    )
