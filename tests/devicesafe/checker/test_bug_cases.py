"""The checker finds each known fault on its marked line, and passes each correct module."""

import ast
import linecache
from pathlib import Path

import pytest

from devicesafe import check
from devicesafe.checker.report import SETTINGS
from devicesafe.checker.target import Target

ROOT = Path(__file__).parents[1]
# The fast tier: one module for each way to find or locate a fault, and each legal difference.
QUICK = {
    "buffer_resized_per_rank:Broken",
    "correct:HoldsReadOnlyContainers",
    "correct:Lazy",
    "correct:NeedsThreeRows",
    "correct:OpsWithoutHalf",
    "correct:Randomness",
    "correct:SharedCodebook",
    "correct:SqueezesToOneScorePerRow",
    "correct:SummaryAsLongAsTheBatch",
    "expert_skipped_when_empty:Broken",
    "faulty:AsksIfParameter",
    "faulty:CounterReassigned",
    "faulty:FixedBatchSize",
    "faulty:FixedBatchSizeThenPooled",
    "faulty:GainUsedForSomeData",
    "faulty:HelperGivenDeviceType",
    "faulty:HookFillsSharedDict",
    "faulty:KeyOnlyForSomeRows",
    "faulty:LocalQueue",
    "faulty:ParameterInForward",
    "faulty:PromotedByFloat32",
    "faulty:ReturnsListBySample",
    "faulty:ReturnsStateLayerFirst",
    "faulty:SqueezesByFunction",
    "faulty:SqueezesTheOutput",
    "faulty:StrayInBackward",
    "faulty:TiedThroughData",
    "forum_affine_matrix:Broken",
    "forum_gradient_filters:Broken",
    "forum_gradient_filters:Fixed",
    "forum_loss_accumulator:Broken",
    "forum_map_beside_weight:Broken",
    "forum_previous_feature_map:Broken",
    "forum_previous_feature_map_as_buffer:Broken",
    "global_grid_cache:Broken",
    "hook_writes_to_original_module:Broken",
    "lambda_closes_over_layers:Broken",
    "legal_batch_norm_statistics:Fixed",
    "legal_cache_refreshed_on_mismatch:Fixed",
    "pack_lengths_on_device:Broken",
    "reentrant_checkpoint_on_shared_layer:Broken",
    "returns_cpu_tensor:Broken",
    "running_mean_keeps_graph:Broken",
}


def modules(faulty):
    """The faulty modules, or the correct ones, as (file, class name)."""
    for file in sorted([*ROOT.glob("cases/*.py"), *ROOT.glob("modules/*.py")]):
        for node in ast.parse(file.read_text()).body:
            if not isinstance(node, ast.ClassDef) or node.name == "Base":
                continue
            is_module = ast.unparse(node.bases).startswith(("nn.", "Base"))
            is_faulty = node.name == "Broken" or file.stem == "faulty"
            if is_module and is_faulty == faulty:
                name = f"{file.stem}:{node.name}"
                marks = [] if name in QUICK else [pytest.mark.exhaustive]
                yield pytest.param(file, node.name, id=name, marks=marks)


@pytest.mark.parametrize(("file", "name"), list(modules(faulty=True)))
def test_finds_the_line(file, name):
    report = check(Target(file, name), Target(file, "inputs"))
    assert len(report.errors) == (2 if name == "InitialisedFlag" else 1), report
    for error in report.errors:
        assert error.file == str(file), report
        assert "# fault" in linecache.getline(error.file, error.line), report


@pytest.mark.parametrize(
    ("case", "setting", "kind", "advice"),
    [
        ("half_precision_fft_of_odd_size", "dtype", "fft_size", "power of two"),
        ("frozen_lstm_in_eval_mode", "gpu", "rnn_mode", "training mode"),
        ("squeeze_drops_batch_of_one", "data_parallel", "squeeze", "Name the dimension"),
        ("sparse_parameter", "ddp", "broadcast", "dense"),
        ("tensor_as_default_argument", "gpu", "device_mix", "Default to None"),
    ],
)
def test_gives_the_cause(case, setting, kind, advice):
    file, others = ROOT / f"cases/{case}.py", SETTINGS.keys() - {setting}
    (error,) = check(Target(file, "Broken"), Target(file, "inputs"), skip=others).errors
    assert "# fault" in linecache.getline(error.file, error.line)
    assert error.kind == kind
    assert advice in error.fix


@pytest.mark.parametrize(("file", "name"), list(modules(faulty=False)))
def test_raises_no_alarm(file, name):
    report = check(Target(file, name), Target(file, "inputs"))
    assert not report.errors, report
