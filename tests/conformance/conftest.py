"""One suite for every driver: the simulator, the CUDA driver on a mock of CuPy, and a real card.

The tests marked `also_on_a_cluster` know nothing of streams, and run on a Dask cluster too.
"""

import pytest

import runnext
from conformance.clusters import ClusterRig, client, cluster_device  # noqa: F401
from rigs import ALL_KINDS, open_rig


@pytest.fixture(params=ALL_KINDS)
def rig(request, monkeypatch):
    if request.param == "cluster":
        yield ClusterRig(request.getfixturevalue("cluster_device"))
        return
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
