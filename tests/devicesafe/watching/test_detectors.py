"""Each broken rule gets its finding on the line to change, and a correct script gets none."""

import inspect
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from devicesafe.watching.report import NEED_VALUES

ROOT = Path(__file__).parents[1]
CASES = sorted(ROOT.glob("script_cases/*.py"))
LEGAL = [case for case in CASES if case.name.startswith("legal_")]
FAULTY = [case for case in CASES if case not in LEGAL]
REPAIRED = [pytest.param(case, marks=pytest.mark.exhaustive) for case in FAULTY]
SCENARIOS = [
    pytest.param(file, function, id=f"{file.stem}:{name}")
    for file in sorted(ROOT.glob("scenarios/*.py"))
    for name, function in runpy.run_path(str(file)).items()
    if inspect.isfunction(function) and hasattr(function, "scenario")
]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these ranks are forked")


@pytest.fixture(scope="session")
def run_ranks():
    command = [sys.executable, "-m", "forked_ranks"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:

        def run(script, version, ranks=2, shapes_only=False):
            launcher.stdin.write(
                json.dumps([str(script), version, ranks, shapes_only]).encode() + b"\n"
            )
            launcher.stdin.flush()
            return json.loads(launcher.stdout.readline())

        yield run


def marked(lines, first=1):
    """The numbers of the lines that a finding may name."""
    return {number for number, line in enumerate(lines, first) if "# fault" in line}


def assert_clean(outcome, but_for=()):
    assert [(f["severity"], f["kind"]) for f in outcome["findings"]] == list(but_for), outcome
    assert not outcome["failed"], outcome["log"]


def assert_found(outcome, expected, file, lines):
    found = outcome["findings"]
    # `expected` has no severity where that depends on whether a race ends in a crash.
    names = [f"{f['severity']} {f['kind']}" if " " in expected else f["kind"] for f in found]
    assert ", ".join(names) == expected, outcome
    for finding in found:
        assert Path(finding["file"]) == file, finding
        assert finding["line"] in lines, finding


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.stem)
def test_a_reported_fault_is_found(run_ranks, case):
    source = case.read_text()
    expected = re.search('FINDING = "(.*)"', source)[1]
    assert_found(run_ranks(case, "broken"), expected, case, marked(source.splitlines()))


@pytest.mark.parametrize("case", [*LEGAL, *REPAIRED], ids=lambda case: case.stem)
def test_a_correct_script_gets_no_finding(run_ranks, case):
    known = re.findall('MISTAKEN_WARNING = "(.*)"', case.read_text())
    assert_clean(run_ranks(case, "fixed"), [("warning", kind) for kind in known])


@pytest.mark.parametrize(("file", "function"), SCENARIOS)
def test_scenario(run_ranks, file, function):
    expected, ranks, _ = function.scenario
    outcome = run_ranks(file, function.__name__, ranks)
    if expected:
        assert_found(outcome, expected, file, marked(*inspect.getsourcelines(function)))
    else:
        assert_clean(outcome)


# These need a score that improves, a gradient that overflows, or a stream's contents.
DEPEND_ON_VALUES = ["best_model_loaded_without_barrier", "scaler_skips_the_averaging_step"]
DEPEND_ON_VALUES += ["stream_shuffled_alike_every_epoch"]


def needs_no_values(case):
    kinds = re.search('FINDING = "(.*)"', case.read_text())[1]
    return not any(kind in kinds for kind in NEED_VALUES) and case.stem not in DEPEND_ON_VALUES


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", list(filter(needs_no_values, FAULTY)), ids=lambda case: case.stem)
def test_a_fault_is_found_on_shapes_alone(run_ranks, case):
    source = case.read_text()
    outcome = run_ranks(case, "broken", shapes_only=True)
    expected = re.search('FINDING = "(.*)"', source)[1]
    assert_found(outcome, expected, case, marked(source.splitlines()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_correct_script_gets_no_error_on_shapes_alone(run_ranks, case):
    outcome = run_ranks(case, "fixed", shapes_only=True)
    assert [f for f in outcome["findings"] if f["severity"] == "error"] == [], outcome["log"]
    assert not outcome["failed"] or "missing value" in (outcome["refusal"] or ""), outcome["log"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("file", "function"), SCENARIOS)
def test_scenario_on_shapes_alone(run_ranks, file, function):
    expected, ranks, _ = function.scenario
    outcome = run_ranks(file, function.__name__, ranks, shapes_only=True)
    if expected and not any(kind in expected for kind in NEED_VALUES):
        assert_found(outcome, expected, file, marked(*inspect.getsourcelines(function)))
    elif not expected:
        assert [f for f in outcome["findings"] if f["severity"] == "error"] == [], outcome["log"]
