"""One suite for every driver: the simulator, the CUDA driver on a mock of CuPy, and a real card."""

import pytest

import runnext
from rigs import ALL_KINDS, open_rig


@pytest.fixture(params=ALL_KINDS)
def rig(request, monkeypatch):
    with open_rig(request.param, monkeypatch) as opened:
        yield opened


@pytest.fixture
def ex(rig):
    with runnext.Executor(2, devices=[rig.device, rig.other]) as executor:
        yield executor


@pytest.fixture
def put(ex, rig):
    return lambda values, **options: ex.tensor(values, device=rig.device, **options)


@pytest.fixture
def there(ex, rig):
    return ex.options(device=rig.device)
