"""Tells the owner's edits from the move to the library, for a run of 146d377.

Such a run stored only a hash of each whole file, which the update has changed.
"""

import ast
import functools
import hashlib
from pathlib import Path

from .git_state import run_git
from .source import Module

# The template's own files: from the hash of each as it is shipped, to its hash in 146d377.
UPDATED = {
    "57f9bea4c5203ed5": "50b706287a2020b4",  # data/__init__.py
    "66243ec5004ba31d": "2c143fce06dc05b5",  # data/denoise.py
    "2bf6016a332573de": "061ca65bb6f86220",  # data/frames.py
    "8b052eed7ee7c3da": "a25f520d189acf29",  # data/segment.py
    "3081d04560274f55": "28ecdc286c610619",  # losses/segmentation.py
    "a3bcebbeaed347fc": "9be244ee33fa468e",  # losses/weighted_sum.py
    "80a8e9f12221219a": "25781a37decdbd84",  # models/__init__.py
    "71f4f60099654f73": "d90497a2ea28c7cb",  # models/layers.py
    "16a21b8a5f6ada90": "386d719e6d1ad558",  # models/networks.py
    "0f043787f5ea4277": "e93a956abbc38e09",  # models/unet.py
    "47b783d4de06fb88": "1f0dbfc47bce6291",  # objective.py
    "69f5eb24747d15cf": "9ae3e7814368cb99",  # schedulers.py
}
RENAMED = {b"find_pictures": b"find_images"}


def hash_file(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def is_unedited(module: Module, stored_hash: str) -> bool:
    """Whether a file is as it was, apart from what the update itself has changed in it."""
    today = hash_file(content := module.path.read_bytes())
    if stored_hash in (today, UPDATED.get(today)):
        return True
    return b"devicesafe" in content and _has_only_moved_imports(module.path, content, stored_hash)


@functools.cache
def _has_only_moved_imports(path: Path, content: bytes, stored_hash: str) -> bool:
    """Finds the file's earlier text in git's history, by its hash."""
    commits = run_git(path.parent, "log", "--format=%H", "--", path.name).decode().split()
    versions = (run_git(path.parent, "show", f"{commit}:./{path.name}") for commit in commits)
    earlier = next((each for each in versions if hash_file(each) == stored_hash), None)
    if earlier is None:
        return False
    for old, new in RENAMED.items():
        earlier = earlier.replace(old, new)
    try:
        (old_imports, old_code), (new_imports, new_code) = _split(earlier), _split(content)
    except SyntaxError:
        return False
    moved = {name for name, origin in new_imports if "devicesafe" in origin}
    return old_code == new_code and all(name in moved for name, _ in old_imports ^ new_imports)


def _split(content: bytes) -> tuple[set[tuple[str, str]], str]:
    """Returns each imported name with where it comes from, and the code without its imports."""
    imports: set[tuple[str, str]] = set()

    class WithoutImports(ast.NodeTransformer):
        def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
            module = "." * getattr(node, "level", 0) + (getattr(node, "module", "") or "")
            imports.update(
                (each.asname or each.name, f"{module} {each.name}") for each in node.names
            )

        visit_ImportFrom = visit_Import

    return imports, ast.dump(WithoutImports().visit(ast.parse(content)))
