import pytest

from autodiff.taped import VALUES


@pytest.fixture
def w(ex):
    return ex.tensor(VALUES)
