import pytest

import runnext
from conformance.clusters import client, cluster_device  # noqa: F401


@pytest.fixture
def ex(cluster_device):  # noqa: F811
    with runnext.Executor(2, devices=[cluster_device]) as executor:
        yield executor
        executor.shutdown(cancel_futures=True)


@pytest.fixture
def there(ex):
    return ex.options(device="cluster")


@pytest.fixture
def put(ex):
    return lambda values, **options: ex.tensor(values, device="cluster", **options)
