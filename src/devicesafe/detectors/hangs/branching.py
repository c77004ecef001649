"""Guesses the line at which the ranks' control flow diverged, from their stacks.

The source text only picks the line to show. It never decides whether there is a hang.
"""

import ast
import enum
import linecache
import re
from collections.abc import Iterator

from ...places import UNKNOWN, Place

NAMES_A_RANK = re.compile(r"rank|is_main|master|is_global_zero|primary|chief", re.IGNORECASE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Clue(enum.IntEnum):
    """Why a line may be where the ranks diverged. The most likely reason comes first."""

    INSIDE_RANK_TEST = enum.auto()  # a call under `if rank == 0`
    RETURN_BY_RANK = enum.auto()  # `if rank != 0: return`
    LOOP_EXIT = enum.auto()  # an `if` with break, continue or return in a loop
    INSIDE_OTHER_TEST = enum.auto()
    INSIDE_LOOP = enum.auto()  # a loop that the other rank is not in
    EARLIER_CALL = enum.auto()
    LATER_CALL = enum.auto()


def branch_line(stacks: list[list[Place]]) -> Place:
    """The line to blame. Each stack is innermost first, and empty for a rank that has ended."""
    one = next(filter(None, stacks), [UNKNOWN])
    other = next((stack for stack in stacks if stack != one), None)
    if other is None:
        return one[0]
    one, other = one[::-1], other[::-1]
    while len(one) > 1 and len(other) > 1 and one[0] == other[0]:  # drop the callers in common
        one, other = one[1:], other[1:]
    clues = [*_clues(one, other), *_clues(other, one)]
    return min(clues, key=lambda clue: clue[0])[1]


def polls(place: Place | None) -> bool:
    """Whether a line is part of a `while` loop that sleeps."""
    loops = [b for b in _enclosing(place) if isinstance(b, ast.For | ast.While)] if place else []
    return bool(loops) and isinstance(loops[-1], ast.While) and "sleep(" in ast.unparse(loops[-1])


def _clues(own: list[Place], other: list[Place]) -> Iterator[tuple[Clue, Place]]:
    """Yields the candidate lines in one rank's stack, each with its reason."""
    for depth, place in enumerate(own):
        beside = other[0].line if other and depth == 0 and other[0].file == place.file else 0
        function, *blocks = _enclosing(place)
        for block in blocks:
            is_shared = _holds(block, beside)
            if isinstance(block, ast.If) and (not is_shared or _divides(block, place.line, beside)):
                by_rank = NAMES_A_RANK.search(ast.unparse(block.test))
                yield Clue.INSIDE_RANK_TEST if by_rank else Clue.INSIDE_OTHER_TEST, place
            elif isinstance(block, ast.For | ast.While):
                for test in _tests_that_leave(block):
                    if not is_shared or beside < test.lineno < place.line:
                        yield Clue.LOOP_EXIT, Place(place.file, test.lineno)
                if not is_shared:
                    yield Clue.INSIDE_LOOP, place
        for test in _tests_that_leave(function):
            if beside < test.lineno < place.line and NAMES_A_RANK.search(ast.unparse(test.test)):
                yield Clue.RETURN_BY_RANK, Place(place.file, test.lineno)
    if own:  # the rank that is behind has made a call that the other has skipped
        is_behind = not other or own[0] < other[0]
        yield Clue.EARLIER_CALL if is_behind else Clue.LATER_CALL, own[0]


def _enclosing(place: Place) -> list[ast.AST]:
    """The function or module around a line, then the statements around it, outermost first."""
    try:
        chain: list[ast.AST] = [ast.parse("".join(linecache.getlines(place.file)))]
    except SyntaxError:
        return [ast.Module([], [])]
    for node in ast.walk(chain[0]):
        if isinstance(node, ast.stmt) and _holds(node, place.line):
            is_script = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
            chain = [node] if isinstance(node, FUNCTIONS) or is_script else [*chain, node]
    return chain


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", -1)


def _divides(branch: ast.If, one: int, other: int) -> bool:
    """Whether exactly one of two lines is in the body of the `if`."""
    in_body = [any(_holds(statement, line) for statement in branch.body) for line in (one, other)]
    return in_body[0] != in_body[1]


def _tests_that_leave(block: ast.AST, inner_loop: bool = False) -> Iterator[ast.If]:
    """The `if` statements that leave a loop or a function, or skip the rest of an iteration."""
    exits = ast.Return if inner_loop else ast.Return | ast.Break | ast.Continue
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.If) and any(isinstance(each, exits) for each in node.body):
            yield node
        if not isinstance(node, FUNCTIONS):
            yield from _tests_that_leave(node, inner_loop or isinstance(node, ast.For | ast.While))
