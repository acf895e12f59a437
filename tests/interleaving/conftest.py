import pytest


@pytest.fixture(autouse=True)
def _has_bytecodes_to_switch_between(plain_python):
    pass
