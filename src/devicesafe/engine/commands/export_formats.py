"""The formats of `export`. Each writes its file and loads it again, so that it can be checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .export_marks import MARK

# What each format needs beside torch.
PACKAGES = {
    ".safetensors": ["safetensors"],
    ".pt2": [],
    ".onnx": ["onnx", "onnxscript", "onnxruntime"],
    ".ckpt": [],
}


def write_safetensors(network: nn.Module, rebuilt: nn.Module, path: Path) -> None:
    """Writes the weights, and loads them back into `rebuilt`."""
    from safetensors.torch import load_file, save

    # Copies, because the format refuses tied weights, which share their memory.
    weights = {name: weight.contiguous().clone() for name, weight in network.state_dict().items()}
    path.write_bytes(save(weights, metadata={"format": "pt", **MARK}))  # save_file ignores umask
    rebuilt.load_state_dict(load_file(path))


def write_ckpt(module: Any, run: dict[str, Any], arguments: dict[str, Any], path: Path) -> None:
    """Writes a checkpoint as Lightning's Trainer does, without the optimizer."""
    import lightning

    checkpoint = run.get("lightning_module", {}).get("added", {"epoch": 0}) | {
        "global_step": run["global_step"],
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": module.state_dict(),
        "hyper_parameters": dict(module.hparams) | arguments,
        "hparams_name": getattr(module, "_hparams_name", "kwargs"),
        **MARK,
    }
    module.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, path)


def write_pt2(network: nn.Module, example: Any, dynamic_axes: Any, path: Path) -> Callable:
    """Writes a torch.export program, and returns it loaded again.

    `dynamic_axes` has the example's structure, with {axis: name} in place of each tensor.
    """
    shapes = tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_axes)
    program = torch.export.export(network, (example,), dynamic_shapes=(shapes,))
    _require_no_limit(program)
    program.example_inputs = None  # or the file would hold a piece of the validation set
    torch.export.save(program, path, extra_files=MARK)
    return torch.export.load(path).module()


def write_onnx(network: nn.Module, example: Any, dynamic_axes: Any, path: Path) -> Callable:
    """Writes an ONNX model, and returns a function that runs it in onnxruntime."""
    import onnxruntime

    input_names = _names("input", example)
    program = torch.onnx.export(
        network,
        (example, {}),  # a dict in the last place is taken for keyword arguments
        dynamic_shapes=(dynamic_axes,),
        input_names=input_names,
        output_names=_names("output", network(example)),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    _require_no_limit(program.exported_program)
    program.model.metadata_props.update(MARK)
    program.save(path)  # above 2 GB, with the weights in a second file
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(input: Any) -> list[Tensor]:
        tensors = dict(zip(input_names, tensors_in(input), strict=True))
        arrays = {node.name: tensors[node.name].numpy() for node in session.get_inputs()}
        return [torch.from_numpy(array) for array in session.run(None, arrays)]

    return run


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _require_no_limit(program: Any) -> None:
    """Refuses a trace that branched on a size, as in `if len(x) > 8`. ONNX would not check it."""
    for symbol, sizes in program.range_constraints.items():
        if str(symbol).startswith("s") and sizes.upper.is_Integer:  # u0 is a size in the data
            raise ValueError(f"the trace holds only up to a size of {sizes.upper}")


def _names(name: str, value: Any) -> list[str]:
    count = len(tensors_in(value))
    return [name] if count == 1 else [f"{name}_{number}" for number in range(count)]
