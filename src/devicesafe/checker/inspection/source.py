"""Picks the line to show for a fault by reading the source. It never decides if there is one."""

import ast
import inspect
import linecache

from torch import nn

from ...places import Place, owner


def forward_line(module: nn.Module) -> Place:
    """The first line of the outermost `forward` that is not torch's own."""
    methods = [getattr(type(m), name) for name in ("forward", "__init__") for m in module.modules()]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    places = [Place(code.co_filename, code.co_firstlineno) for code in codes if code]
    return next((place for place in places if owner(place.file) != "torch"), places[0])


def return_line(module: nn.Module) -> Place:
    start = forward_line(module)
    returns = [node.lineno for node in _function_at(start) if isinstance(node, ast.Return)]
    return Place(start.file, max(returns, default=start.line))


def first_use(module: nn.Module, argument: str) -> Place:
    start = forward_line(module)
    uses = [n.lineno for n in _function_at(start) if isinstance(n, ast.Name) and n.id == argument]
    return Place(start.file, min(uses, default=start.line))


def caller_chooses(place: Place, keyword: str) -> bool:
    """Whether this line passes one of its function's own arguments on as `keyword`."""
    nodes = _function_at(place)
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    arguments -= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return any(
        node.arg == keyword and node.lineno == place.line and ast.unparse(node.value) in arguments
        for node in nodes
        if isinstance(node, ast.keyword)
    )


def cache_test(place: Place, name: str) -> Place | None:
    """The line that decides whether the cache `name`, filled at `place`, is still valid."""
    nodes = [node for node in _function_at(place) if getattr(node, "lineno", 0) <= place.line]
    tests = [node for node in nodes if isinstance(node, ast.If)]
    naming = [test for test in tests if name and name in ast.unparse(test.test)]
    enclosing = [test for test in tests if place.line <= (test.end_lineno or 0)]
    if not (naming or enclosing):
        return None
    test = max(naming or enclosing, key=lambda test: test.lineno)
    match test.test:
        case ast.Compare(left=ast.Name(key), ops=[ast.In() | ast.NotIn()]):  # `key in cache`
            stores = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
            lines = [store.lineno for store in stores if store.id == key]
            return Place(place.file, max(lines, default=test.lineno))
    return Place(place.file, test.lineno)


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
