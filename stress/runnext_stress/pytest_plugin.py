"""The pytest plugin. pytest loads it wherever runnext is installed, so it imports on need."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import runnext

EXPLORER = "runnext-explorer"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("runnext", "race mode, for tests that use runnext_executor")
    group.addoption("--runnext-race", type=int, metavar="N", help="run each under N schedules")
    group.addoption("--runnext-seed", type=int, default=0, help="picks the schedules (default 0)")
    group.addoption("--runnext-timeout", type=float, help="seconds that one step may be blocked")
    group.addoption("--runnext-replay", metavar="TOKEN", help="run the schedule of a failure")


def pytest_configure(config: pytest.Config) -> None:
    if (config.option.runnext_race, config.option.runnext_replay) != (None, None):
        from runnext_stress.race.under_pytest import Explorer

        config.pluginmanager.register(Explorer(config), EXPLORER)


@pytest.fixture
def runnext_executor(request: pytest.FixtureRequest) -> Iterator["runnext.Executor"]:
    """An executor for one test: in race mode under --runnext-race or --runnext-replay."""
    import runnext

    explorer = request.config.pluginmanager.get_plugin(EXPLORER)
    is_explored = explorer is not None and explorer.is_running(request.node)
    with explorer.executor() if explorer and is_explored else runnext.Executor() as executor:
        yield executor
