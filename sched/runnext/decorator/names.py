"""The names in a function's bytecode, and those of them that call for real arrays."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

# They take another path for anything but a real array, or refuse it.
NEEDY_PACKAGES = frozenset({"pandas", "xarray", "numba", "torch", "cv2", "hashlib"})
# `shuffle` swaps the rows of anything but a real array as views, which loses some.
NEEDY_FUNCTIONS = frozenset({"shuffle", "frombuffer", "assert_equal", "assert_almost_equal"})
_NEEDY_NAMES = (
    NEEDY_PACKAGES
    | NEEDY_FUNCTIONS
    | {"resize", "setflags", "ctypes", "__array_interface__", "__array_namespace__"}
    | {"memoryview", "bytearray", "from_numpy"}
    | {"MemoryError"}  # which a deferred op would raise on a later line, if at all
)
_FILL_OUT = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma"})
_SET_ON_REAL = frozenset({"shape", "dtype", "strides", "writeable"})
_READ_ON_REAL = frozenset({"base", "owndata"})


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    obstacle: str | None


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    found = [(x.opname, x.argval) for each in _nested(code) for x in dis.get_instructions(each)]
    global_names = frozenset(name for op, name in found if op.endswith(("_GLOBAL", "_NAME")))
    attributes = frozenset(name for op, name in found if op.endswith(("_ATTR", "_METHOD")))
    every = global_names | attributes
    obstacles = {*every & _NEEDY_NAMES}
    for (_, loaded), (op, name) in pairwise(found):
        receiver = loaded[-1] if type(loaded) is tuple and loaded else loaded  # of a double load
        on_real = _SET_ON_REAL if op == "STORE_ATTR" else _READ_ON_REAL
        if op.endswith("_ATTR") and name in on_real and receiver != "self":
            obstacles.add(name)
    if "type" in global_names and "ndarray" in every:
        obstacles.add("type")
    keywords = [x for each in _nested(code) for x in each.co_consts if type(x) is tuple]
    if any("out" in x for x in keywords):
        obstacles |= every & _FILL_OUT
    return Names(global_names, attributes, min(obstacles, default=None))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
