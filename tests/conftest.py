import gc
import inspect
import signal
import sys
import threading

import hypothesis
import pytest

import runnext
from runnext.core import monitor
from runnext.race.modes import seed_in
from runnext.race.simulation.run import current_run
from support import LateDevice, run_child

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=300,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_frozen_for = None  # the file of tests


def _waits_on_real_threads(item):
    """Whether a test uses a module, a helper or a fixture that race mode cannot schedule."""
    function = inspect.unwrap(item.function)
    used = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    return any(x is y for x in used for y in (threading, run_child, LateDevice)) or any(
        name in item.fixturenames for name in ("eager_switching", "ctrl_c")
    )


def _names_in(code):
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def pytest_collection_modifyitems(config, items):
    """Under RUNNEXT_SHUFFLE or RUNNEXT_RACE, leave out the tests that the mode contradicts."""
    is_raced = seed_in("RUNNEXT_RACE") is not None
    if not is_raced and seed_in("RUNNEXT_SHUFFLE") is None:
        return

    def fits(item):
        if item.get_closest_marker("exact_order"):
            return False
        return not is_raced or not (
            item.get_closest_marker("not_in_race_mode") or _waits_on_real_threads(item)
        )

    config.hook.pytest_deselected(items=[item for item in items if not fits(item)])
    items[:] = filter(fits, items)


def pytest_runtest_setup(item):
    """Many tests run the collector, which would spend its time on what earlier files left."""
    global _frozen_for
    if item.path != _frozen_for:
        _frozen_for = item.path
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A Ctrl-C that a test sends and does not catch fails that test, and the run goes on."""
    try:
        return (yield)
    except KeyboardInterrupt as error:
        if "ctrl_c" not in getattr(item, "fixturenames", ()):
            raise
        raise AssertionError("a KeyboardInterrupt escaped the test") from error


@pytest.fixture(autouse=True)
def _schedule_ends_with_the_test():
    """Under RUNNEXT_RACE, an executor left open would draw all later tests into its schedule."""
    yield
    if (run := current_run()) is not None:
        run.end()


@pytest.fixture(autouse=True)
def _an_error_ends_the_monitor(monkeypatch):
    """It would log the error and go on, and the test would pass."""

    def fail(text):
        raise AssertionError(text())

    monkeypatch.setattr(monitor, "log_aside", fail)


@pytest.fixture
def ex():
    with runnext.Executor(2) as executor:
        yield executor
        executor.shutdown(cancel_futures=True)


@pytest.fixture
def single():
    with runnext.Executor(1) as executor:
        yield executor
        executor.shutdown(cancel_futures=True)


@pytest.fixture(params=["inline", "scheduled"])
def either(request, ex):
    """An executor that runs inline every op it can, or none."""
    ex._dispatcher.inline_seconds = float("inf") if request.param == "inline" else -1.0
    return ex


@pytest.fixture
def eager_switching():
    """Make the GIL change hands as often as it can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.fixture
def no_collector():
    """Only reference counts free anything. Earlier tests' garbage goes first."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
