"""A pytest plugin: `@pytest.mark.virtual_gpus(2)` runs a test on virtual GPUs, and watches it."""

import warnings
from collections.abc import Collection, Generator, Iterator

import pytest

import devicesafe

MARKER = (
    "virtual_gpus(count=2, memory=None, ignore=()): run on virtual GPUs, with the processes that "
    "the test starts, and fail on any error that devicesafe finds"
)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", MARKER)


@pytest.fixture(autouse=True)
def _virtual_gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    """Enters the simulation before a test's other fixtures, so that they can use a GPU too."""
    if marker := request.node.get_closest_marker("virtual_gpus"):
        count, memory, _ = _settings(*marker.args, **marker.kwargs)
        with devicesafe.virtual_gpus(count, memory=memory):
            yield
    else:
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if not (marker := item.get_closest_marker("virtual_gpus")):
        return (yield)
    report = devicesafe.RunReport()
    try:
        with devicesafe.watch(*_settings(*marker.args, **marker.kwargs)) as report:
            yield
    except devicesafe.CannotSimulate as reason:
        pytest.skip(str(reason))
    except Exception:
        if all(finding.kind == "exception" for finding in report.errors):
            raise  # pytest's traceback says more than the report
    if report.errors:
        pytest.fail(str(report), pytrace=False)
    for finding in report.findings:
        warnings.warn_explicit(str(finding), UserWarning, finding.file, finding.line)


def _settings(
    count: int = 2, memory: int | str | None = None, ignore: Collection[str] = ()
) -> tuple[int, int | str | None, Collection[str]]:
    return count, memory, ignore
