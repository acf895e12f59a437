from functools import partial

import pytest

import runnext.dask


@pytest.fixture
def get(ex):
    return partial(runnext.dask.get, executor=ex)
