"""The pytest plugin. pytest loads it wherever runnext is installed, so it imports lazily."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from runnext_stress.race.pytest_selection import MARKER, is_asked_for

if TYPE_CHECKING:
    import runnext

EXPLORER = "runnext-explorer"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("runnext", "race mode, for tests with runnext_executor or runnext_race")
    group.addoption("--runnext-race", type=int, metavar="N", help="run each under N schedules")
    group.addoption("--runnext-seed", type=int, default=0, help="picks the schedules (default 0)")
    group.addoption(
        "--runnext-switch",
        metavar="lines|sync|tasks",
        help="where threads take turns (default lines)",
    )
    group.addoption(
        "--runnext-include",
        metavar="NAME",
        action="append",
        help="also switch inside this installed library",
    )
    group.addoption("--runnext-timeout", type=float, help="seconds that one step may be blocked")
    group.addoption("--runnext-replay", metavar="TOKEN", help="run the schedule of a failure")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(runs=100, seed=0, switch='lines', include=(), timeout=5): "
        "run the test under many schedules of its threads and tasks",
    )
    if is_asked_for(config):
        _load_explorer(config)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker(MARKER) for item in session.items):
        _load_explorer(session.config)


def _load_explorer(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(EXPLORER):
        from runnext_stress.race.under_pytest import Explorer

        config.pluginmanager.register(Explorer(config), EXPLORER)


@pytest.fixture
def runnext_executor(request: pytest.FixtureRequest) -> Iterator["runnext.Executor"]:
    """An executor for one test: in race mode under --runnext-race or the runnext_race marker."""
    import runnext

    explorer = request.config.pluginmanager.get_plugin(EXPLORER)
    is_explored = explorer is not None and explorer.is_running(request.node)
    with explorer.executor() if explorer and is_explored else runnext.Executor() as executor:
        yield executor
