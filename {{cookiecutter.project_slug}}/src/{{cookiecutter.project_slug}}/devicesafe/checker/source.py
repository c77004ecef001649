"""Questions that only the source text can answer."""

import ast
import inspect
import linecache

from torch import nn

from ..places import Place, owner


def forward_line(module: nn.Module) -> Place:
    """Where the outermost forward that is not torch's begins."""
    codes = [getattr(inspect.unwrap(type(m).forward), "__code__", None) for m in module.modules()]
    places = [Place(code.co_filename, code.co_firstlineno) for code in codes if code]
    return next((place for place in places if owner(place.file) != "torch"), places[0])


def return_line(module: nn.Module) -> Place:
    start = forward_line(module)
    returns = [node.lineno for node in _function_at(start) if isinstance(node, ast.Return)]
    return Place(start.file, max(returns, default=start.line))


def cache_test(place: Place, name: str) -> Place | None:
    """The `if` that decides whether the line at `place`, which fills the cache `name`, runs."""
    tests = [n for n in _function_at(place) if isinstance(n, ast.If) and n.lineno <= place.line]
    naming = [test for test in tests if name and name in ast.unparse(test.test)]
    enclosing = [test for test in tests if place.line <= (test.end_lineno or 0)]
    lines = [test.lineno for test in naming or enclosing]
    return Place(place.file, max(lines)) if lines else None


def _function_at(place: Place) -> list[ast.AST]:
    """The nodes of the innermost function around a line."""
    try:
        tree = ast.parse("".join(linecache.getlines(place.file)))
    except SyntaxError:
        return []
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and node.lineno - len(node.decorator_list) <= place.line <= (node.end_lineno or 0)
    ]
    return list(ast.walk(around[-1])) if around else []
