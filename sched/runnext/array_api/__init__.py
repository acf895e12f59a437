"""The Python array API standard, revision 2024.12, for tensors.

`Tensor.__array_namespace__` returns this module, which is how scikit-learn, SciPy and einops find
it. It has every function, dtype and constant of the standard, and the extensions `linalg` and
`fft`. Functions take tensors and return tensors, and wait only where NumPy's function of the same
name would wait for a tensor.

A function that makes a tensor uses the executor of its `device=`, or else that of the tensor that
it is given, or else `runnext.default_executor()`.
"""

from math import e, inf, nan, pi
from typing import Any

import numpy as np

from runnext.array_api import creation, dtypes, fft, functions, linalg
from runnext.array_api import special as special
from runnext.array_api.creation import *  # noqa: F403
from runnext.array_api.dtypes import *  # noqa: F403
from runnext.array_api.functions import *  # noqa: F403
from runnext.array_api.inspection import Info
from runnext.array_api.table import MAIN_FUNCTIONS

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__array_api_version__ = API_VERSIONS[-1]
newaxis = None


def __array_namespace_info__() -> Info:
    """Return the object that tells which devices, dtypes and capabilities there are."""
    return Info()


_members = {**dtypes.DTYPES, **MAIN_FUNCTIONS}
globals().update(_members)

__all__ = ["__array_api_version__", "__array_namespace_info__", "fft", "linalg"]
__all__ += ["e", "inf", "nan", "newaxis", "pi"]
__all__ += creation.__all__
__all__ += dtypes.__all__
__all__ += functions.__all__
__all__ += sorted(_members)


def __getattr__(name: str) -> Any:
    """Give NumPy's other functions too, if they dispatch on tensors.

    xarray calls `pad`, `einsum` and more through the namespace of any array that has one.
    """
    found = vars(np).get(name)
    if isinstance(found, np.ufunc | type(np.sum)) or found is np.lib:
        return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
