"""Tells the files that `export` wrote from anyone else's, which it must not replace."""

import contextlib
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

MARK = {"software": "devicesafe export"}  # in each format's own metadata


def replaceable_files(path: Path, draft: Path) -> set[str]:
    """The names of `path` and its side files if export wrote them, and otherwise none.

    Earlier releases left no mark. Such a file counts if it holds the same network as `draft`.
    """
    suffix = path.suffix.lower()
    with contextlib.suppress(Exception):  # each library has its own errors for a foreign file
        if suffix == ".onnx":
            return _replaceable_onnx(path, draft)
        if suffix == ".ckpt":  # read as bytes, since loading one can run code
            with zipfile.ZipFile(path) as archive:
                is_ours = MARK["software"].encode() in archive.read(archive.namelist()[0])
            return {path.name} if is_ours else set()
        if (_is_our_pt2 if suffix == ".pt2" else _is_our_safetensors)(path, draft):
            return {path.name}
    return set()


def _is_our_safetensors(path: Path, draft: Path) -> bool:
    from safetensors import safe_open

    with safe_open(path, "pt") as old, safe_open(draft, "pt") as new:
        if old.metadata() != {"format": "pt"}:
            return old.metadata() == new.metadata()
        names = new.keys()
        same = (torch.equal(old.get_tensor(name), new.get_tensor(name)) for name in names)
        return old.keys() == names and all(same)


def _is_our_pt2(path: Path, draft: Path) -> bool:
    """Reads the archive itself, since loading a stranger's program can run code."""

    def checksums(archive: zipfile.ZipFile) -> list[int]:
        """Of the weights, the constants, the example inputs and any extra files."""
        parts = [part for part in archive.infolist() if re.search("/(data|extra)/", part.filename)]
        return sorted(part.CRC for part in parts if mark != part.CRC)

    mark = zlib.crc32(MARK["software"].encode())
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(draft) as new:
        return any(mark == part.CRC for part in old.infolist()) or checksums(old) == checksums(new)


def _replaceable_onnx(path: Path, draft: Path) -> set[str]:
    import onnx

    def network(model: Any) -> list[Any]:
        graph = model.graph
        values = [(each.name, each.raw_data) for each in graph.initializer]
        return [values, [node.op_type for node in graph.node], graph.input[0].name]

    old = onnx.load(path, format="protobuf", load_external_data=False)
    entries = [entry for each in old.graph.initializer for entry in each.external_data]
    side_files = {entry.value for entry in entries if entry.key == "location"}
    if MARK.items() <= {entry.key: entry.value for entry in old.metadata_props}.items():
        return {path.name, *side_files}
    new = onnx.load(draft, format="protobuf", load_external_data=False)
    return {path.name} if not side_files and network(old) == network(new) else set()
