"""Libraries that use the namespace take tensors and give tensors."""

import os
import subprocess
import sys
from pathlib import Path

import einops.array_api as einops
import numpy as np
import pytest
import xarray

import runnext
import runnext.array_api as xp
from support import assert_same

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.not_in_race_mode
def test_scipy_and_scikit_learn():
    """SciPy reads its variable once, when it is imported, so they need a process of their own."""
    child = subprocess.run(
        [sys.executable, Path(__file__).with_name("with_scipy_array_api.py")],
        env={**os.environ, "SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr


def test_einops(device):
    def use(x):
        packed, shapes = einops.pack([x, x[:, 0]], "a * c")
        return [
            einops.rearrange(x, "a b (c d) -> (b c) d a", d=2),
            einops.rearrange([x, x], "n a b c -> a (n b) c"),
            einops.reduce(x, "a b c -> c a", "mean"),
            einops.reduce(x, "a b c -> ", "max")[...],
            einops.repeat(x, "a b c -> a (b 2) c n", n=2),
            packed,
            *einops.unpack(packed, shapes, "a * c"),
        ]

    found = use(xp.asarray(X, device=device))
    assert all(x.device == device for x in found)
    assert_same(found, use(X))


@pytest.mark.parametrize(
    "source",
    [
        "d.rolling(z=2).mean()",
        "d.shift(x=1).fillna(0)",
        "d.dot(d, dim='z')",
        "d.isin([2.0])",
        "d.std('y', skipna=False, ddof=1)",
        "d.mean('y', skipna=False, dtype='f4')",
        "d.cumsum('x', skipna=False)",
        "d.astype(int, casting='unsafe').clip(0.5, 2.5)",
        "d.isel(y=[0, 2]).T",
    ],
)
def test_xarray_asks_more_of_a_namespace_than_the_standard_has(ex, source):
    found, expected = (
        eval(source, {"d": xarray.DataArray(x, dims=("x", "y", "z"))}).data
        for x in (ex.tensor(X), X)
    )
    assert isinstance(found, runnext.Tensor)
    assert_same(found, expected)
