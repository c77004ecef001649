"""Traces an exception back to the line to change, which under a library is rarely where it is."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..blame import summary
from ..findings import Finding
from ..places import Place, owner, traceback_frames, user_line, user_lines
from ..watching.hooks import around
from ..watching.link import link
from ..watching.report import error

FIXES = {  # by a phrase of torch's message
    "finished reduction in the prior iteration": (
        "Use every parameter in every step, or let DDP search for unused ones: "
        "find_unused_parameters=True, in transformers ddp_find_unused_parameters=True, and in "
        'Lightning strategy="ddp_find_unused_parameters_true".'
    ),
    "ready only once": "Run one backward per forward pass. For a checkpoint, use_reentrant=False.",
    "Parallel' object has no attribute": (
        'Take it from the module inside: getattr(model, "module", model) works with any number of '
        "GPUs."
    ),
    '"module.': "Save and load `model.module.state_dict()`, whose keys have no prefix.",
}
NOT_REENTRANT = (
    'Checkpoint with use_reentrant=False. In transformers, pass {"use_reentrant": False} as '
    "gradient_checkpointing_kwargs."
)


class CheckpointingProbe:
    """Remembers the line that has turned on a library's activation checkpointing."""

    place: Place | None = None

    @around("torch.nn:Module.__setattr__")
    def assign(self, original: Callable, module: nn.Module, name: str, value: Any) -> None:
        if value is True and "checkpoint" in name:
            CheckpointingProbe.place = user_line()
        original(module, name, value)


def explain_exception(exception: Exception) -> Finding:
    frames, text = traceback_frames(exception), str(exception)
    place, message = user_lines(frames)[0], summary(exception)
    fix = next((FIXES[phrase] for phrase in FIXES if phrase in text), "See the traceback above.")
    if "ready only once" in text and CheckpointingProbe.place:
        message = (
            "This turns on reentrant activation checkpointing, under which DDP gets a gradient "
            f'twice, and raises "Expected to mark a variable ready only once" at {place}.'
        )
        return error("exception", CheckpointingProbe.place, message, NOT_REENTRANT)
    if isinstance(exception, AttributeError) and link.rank and (found := _assignment(exception)):
        method, line = found
        message = (
            f"This line has not run on rank {link.rank}, which therefore lacks "
            f"`{exception.name}` at {place}."
        )
        fix = "Set it on every rank."
        if method == "prepare_data":
            message += " Lightning calls prepare_data in only one process of a node."
            fix = "Only write files in prepare_data. Load them and set attributes in setup(stage)."
        return error("exception", line, message, fix)
    return error("exception", place, message, fix)


def _assignment(exception: AttributeError) -> tuple[str, Place] | None:
    """The method and the line in which the user's class assigns the attribute that is missing."""
    members = (each for kind in type(exception.obj).__mro__ for each in vars(kind).values())
    for function in filter(inspect.isfunction, map(_unwrapped, members)):
        code = function.__code__
        for instruction in dis.get_instructions(code) if owner(code.co_filename) == "user" else ():
            if (instruction.opname, instruction.argval) == ("STORE_ATTR", exception.name):
                line = instruction.positions and instruction.positions.lineno
                return code.co_name, Place(code.co_filename, line or code.co_firstlineno)
    return None


def _unwrapped(member: Any) -> Any:
    return inspect.unwrap(member) if inspect.isfunction(member) else member
