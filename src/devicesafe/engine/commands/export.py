"""The `export` command: writes the network to a file, and keeps it only if its output matches."""

import contextlib
import copy
import importlib.util
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ...failures import Failure, InputError
from ..building.datasets import build_samples
from ..building.trained import build_network, load_network, read_config
from ..config import Config, build, locate
from ..config.nested import is_block, walk
from ..config.saved import to_stored
from ..package import Package
from ..system.atomic import reporting_os_errors
from ..training.lightning_module.overrides import is_lightning_module
from ..training.randomness.global_state import restoring_global_state
from ..training.records.checkpoints import read_checkpoint
from .export_formats import (
    PACKAGES,
    tensors_in,
    write_ckpt,
    write_onnx,
    write_pt2,
    write_safetensors,
)
from .export_marks import replaceable_files
from .outcome import Outcome

TOLERANCE = 1e-3  # of an output's largest value


@restoring_global_state()
def export(
    package: Package, checkpoint: str, out: str, overrides: Sequence[str] = (), trust: bool = False
) -> Outcome:
    path = Path(out).expanduser()
    if (suffix := path.suffix.lower()) not in PACKAGES or path.is_dir():
        raise InputError(f"--out must be a file that ends in one of {', '.join(PACKAGES)}.")
    if missing := [name for name in PACKAGES[suffix] if importlib.util.find_spec(name) is None]:
        raise InputError(f'{suffix} needs {", ".join(missing)}. Run: pip install -e ".[export]"')
    config = read_config(package, checkpoint, overrides, trust)
    network = load_network(config, checkpoint)
    with reporting_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent)
    with scratch as folder, torch.no_grad():
        draft = Path(folder, path.name)
        if suffix == ".ckpt":
            report = _export_for_lightning(config, network, checkpoint, draft)
        elif suffix == ".safetensors":
            report = _export_weights(config, network, draft)
        else:
            write = write_onnx if suffix == ".onnx" else write_pt2
            report = _export_graph(write, network, _validation_input(config), draft)
        _move_into_place(draft, path)
    return Outcome(f"Wrote {path}. {report}")


def _move_into_place(draft: Path, path: Path) -> None:
    """Moves the draft and any side file, if they replace only what export wrote."""
    ours = replaceable_files(path, draft)
    moves = {file: path.with_name(file.name) for file in draft.parent.iterdir()}
    for target in moves.values():
        if os.path.lexists(target) and target.name not in ours:
            raise InputError(f"your file {target} would be overwritten: choose another --out.")
    with reporting_os_errors(path):
        for file, target in moves.items():
            file.replace(target)


def _export_weights(config: Config, network: nn.Module, path: Path) -> str:
    """Writes safetensors, and compares a network rebuilt from them. Returns what was checked."""
    rebuilt = build_network(config).eval()
    with _explaining_a_failure(path):
        write_safetensors(network, rebuilt, path)
        torch.testing.assert_close(rebuilt.state_dict(), network.state_dict(), rtol=0, atol=0)
    try:
        network(input := _validation_input(config))
    except (InputError, TypeError):  # the data is elsewhere, or the network needs a target too
        return "Its weights match the network's. There was no input to compare their outputs on."
    with _explaining_a_failure(path):
        return (
            f"Its output differs from the network's by {_compare(rebuilt, network, [input]):.1g}."
        )


def _export_for_lightning(config: Config, module: Any, checkpoint: str, path: Path) -> str:
    """Writes what the module's own `load_from_checkpoint` opens, and opens it that way."""
    if not is_lightning_module(type(module)):
        raise InputError(".ckpt is for a LightningModule. For other networks, use .safetensors.")
    stored = to_stored(config)
    secret = {key.split(".")[1] for key in stored.get("environment", ()) if key[:6] == "model."}
    is_own_class = locate(config.model, "model") is type(module)
    arguments = {n: v for n, v in config.model.items() if n != "_target_"} if is_own_class else {}
    # What the module has not recorded is added, unless it must be built or is a secret.
    missing = {name: value for name, value in arguments.items() if name not in module.hparams}
    withheld = {
        n: v for n, v in missing.items() if n in secret or any(is_block(x) for _, x in walk(v))
    }
    added = {name: value for name, value in missing.items() if name not in withheld}
    with _explaining_a_failure(path):
        write_ckpt(module, read_checkpoint(checkpoint), added, path)
        given = build({"_target_": "builtins.dict", **withheld}, "model")
        opened = type(module).load_from_checkpoint(path, "cpu", weights_only=False, **given)
        ours, theirs = (each.state_dict() for each in (opened.to(module.dtype), module))
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=0)
    call = ", ".join([repr(path.name), *(f"{name}=..." for name in withheld)])
    return f"{type(module).__name__}.load_from_checkpoint({call}) gives the same weights."


def _export_graph(write: Callable, network: nn.Module, batch: Any, path: Path) -> str:
    """Traces the network, compares the result, and returns what was checked.

    The batch size is always dynamic. So is an image's size or a sequence's length, where that
    works.
    """
    example = _batch_of(batch, 2)  # tracing would take a size of 1 for a constant

    def attempt(dynamic_sizes: bool, inputs: list[Any]) -> str:
        axes = tree_map(lambda x: _dynamic_axes(x, dynamic_sizes), example)
        with _quiet():
            error = _compare(write(network, example, axes, path), network, inputs)
        shapes = [
            ", ".join(
                str(_dynamic_axes(x, dynamic_sizes).get(axis, n)) for axis, n in enumerate(x.shape)
            )
            for x in tensors_in(example)
        ]
        return (
            f"It takes [{'], ['.join(shapes)}], and its output differs from the network's by at "
            f"most {error:.1g}."
        )

    inputs = [_batch_of(batch, 1), _batch_of(batch, 3)]
    if any(map(_size_axes, tensors_in(example))):
        with contextlib.suppress(Exception):  # the network, or its trace, takes only some sizes
            cropped = [tree_map_only(Tensor, partial(_crop, by=by), example) for by in (1, 2, 7)]
            return attempt(True, inputs + cropped)
    with _explaining_a_failure(path):
        return attempt(False, inputs)


def _compare(exported: Callable, network: nn.Module, inputs: list[Any]) -> float:
    """Returns the largest difference between the outputs, or raises if it is more than rounding."""
    largest = 0.0
    for input in inputs:
        outputs = []
        for run in (exported, network):
            torch.manual_seed(0)
            outputs.append(tensors_in(run(copy.deepcopy(input))))
        if not outputs[1]:
            raise ValueError("the network's output holds no tensor")
        for ours, theirs in zip(*outputs, strict=True):
            ours, theirs = ours.double(), theirs.double()
            if ours.shape != theirs.shape:
                raise ValueError(f"its output has the shape {ours.shape}, and not {theirs.shape}")
            if ours.numel():
                error = float((ours - theirs).where(ours != theirs, 0).abs().max())
                if not error <= TOLERANCE * float(theirs.nan_to_num(0, 0, 0).abs().max()):
                    raise ValueError(f"its output differs from the network's by {error:.3g}")
                largest = max(largest, error)
    return largest


def _validation_input(config: Config) -> Any:
    samples, seed = build_samples(config, "val"), (config.seed, "val", 0)
    try:
        input, _ = samples.load(range(min(3, len(samples))), seed)
    except InputError:  # they differ in size
        input, _ = samples.load([0], seed)
    if config.trainer.precision.startswith("64"):
        return tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, input)
    return input


def _batch_of(batch: Any, count: int) -> Any:
    """Makes a batch of `count` samples, repeating some if needed."""
    return tree_map_only(Tensor, lambda x: x[torch.arange(count) % len(x)], batch)


def _size_axes(tensor: Tensor) -> dict[int, str]:
    """Guesses which axes are an image's height and width, or a token sequence's length."""
    if tensor.dim() >= 4:
        return {tensor.dim() - 2: "height", tensor.dim() - 1: "width"}
    return {1: "length"} if tensor.dim() == 2 and not tensor.is_floating_point() else {}


def _dynamic_axes(leaf: Any, dynamic_sizes: bool) -> Any:
    if not isinstance(leaf, Tensor):
        return None
    return {0: "batch"} | (_size_axes(leaf) if dynamic_sizes else {})


def _crop(tensor: Tensor, by: int) -> Tensor:
    for axis in _size_axes(tensor):
        tensor = tensor.narrow(axis, 0, max(tensor.size(axis) - by, 1))
    return tensor.contiguous()


@contextlib.contextmanager
def _explaining_a_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # ONNX wraps it in a page of advice
        reason = str(cause).strip().partition("\n")[0]
        raise Failure(f"cannot export the network as {path.suffix}: {reason}") from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the exporters' warnings, and the graph that they print after each failure."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
