"""`nn.logsumexp` against SciPy's."""

import numpy as np
import pytest

from runnext import nn

special = pytest.importorskip("scipy.special")

VALUES = np.random.default_rng(0).normal(size=(3, 4, 5)) * 30
EDGES = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [0, -50]])


@pytest.mark.parametrize(
    ("a", "options"),
    [
        (VALUES, {}),
        (VALUES.T, {"axis": (0, -1), "keepdims": True}),
        (VALUES[::-1].astype(">f8"), {"axis": 1, "b": np.arange(5.0)}),
        (VALUES.astype(np.float32), {"axis": 0, "b": 2}),
        (VALUES[0, 0], {"axis": 1, "b": VALUES[1]}),
        (EDGES, {"axis": 1}),
        (EDGES, {"axis": 1, "b": [0, 1]}),
        (np.zeros(2), {"b": [1, -1]}),
        (np.arange(4), {}),
        (np.zeros((0, 3)), {"axis": 0}),
        (np.array(2.0), {}),
    ],
)
def test_it_agrees_with_scipy(either, a, options):
    expected = special.logsumexp(a, **options)
    for found in nn.logsumexp(either.tensor(a), **options).numpy(), nn.logsumexp(a, **options):
        assert type(found) is type(expected)
        tolerance = 20 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, rtol=tolerance, strict=True)


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs real numbers, but b is complex128"):
        nn.logsumexp(VALUES, b=1j)
    with pytest.raises(ValueError, match="axis 3 is out of bounds"):
        nn.logsumexp(VALUES, 3)
    with pytest.raises(ValueError, match="broadcast"):
        nn.logsumexp(VALUES, b=np.ones(2))
