import pytest

from runnext_compiled.loader import REPLACED


@pytest.fixture(autouse=True)
def _plain_python(monkeypatch):
    """The search switches threads between bytecodes, so it runs the compiled methods' sources."""
    for replaced in REPLACED.values():
        monkeypatch.setattr(*replaced)
