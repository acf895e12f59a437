"""What the tests of graphs on the CPU share: a fixture under which even tiny ops join one."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest

from runnext.backends import host
from support import sum_as_numpy_up_to

TILE = 16
X = np.arange(1.0, 201).reshape(10, 20)


@pytest.fixture
def deferring(ex, monkeypatch):
    ex._dispatcher.inline_seconds = -1
    monkeypatch.setattr(host, "REFERENCE_TILE", TILE)
    sum_as_numpy_up_to(monkeypatch, TILE)
    with np.errstate(all="ignore"):  # or a warning would be an error, and nothing be deferred
        yield


def is_deferring(ex):
    return any(graph.op_list is not None for graph in ex._dispatcher.recorder.open.values())


@contextmanager
def warnings_caught():
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
        warnings.simplefilter("always")
        yield caught
