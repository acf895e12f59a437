"""SciPy's ufuncs, in the place where SciPy looks for a namespace's own special functions.

Under `SCIPY_ARRAY_API=1`, `scipy.special.expit` and the like are wrappers. One that finds nothing
here converts its tensors to arrays, so it waits, leaves the device, and cannot be differentiated or
captured. The ufunc inside the wrapper dispatches to the op table, as it does without that variable.
"""

import numpy as np

from runnext.ops.ufuncs import scipy_ufunc

# SciPy builds these from the namespace's arithmetic, which has gradients that their ufuncs lack.
_COMPOSED = frozenset({"rel_entr", "xlogy"})


def __getattr__(name: str) -> np.ufunc:
    if name not in _COMPOSED and (ufunc := scipy_ufunc(name)) is not None:
        return ufunc
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
