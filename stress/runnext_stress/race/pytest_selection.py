"""Which tests are explored. pytest imports this in every session, so it does not import runnext."""

import pytest

MARKER = "runnext_race"
_FIXTURE = "runnext_executor"


def is_asked_for(config: pytest.Config) -> bool:
    """Whether the command line turns race mode on."""
    return (config.option.runnext_race, config.option.runnext_replay) != (None, None)


def is_explored(item: pytest.Item) -> bool:
    if item.get_closest_marker(MARKER):
        return True
    return is_asked_for(item.config) and _FIXTURE in getattr(item, "fixturenames", ())
