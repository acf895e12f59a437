"""The C extension, where there is one, and the numbers that `kernels.h` shares with Python."""

from typing import TYPE_CHECKING

from runnext.core.lowlevel import IS_COMPILED
from runnext_devices import extensions

# Only the engine's queues can run these kernels, and either binary may be stale without the other.
_IS_LOADED = IS_COMPILED and extensions.load("runnext_devices.cpu._kernels")

if TYPE_CHECKING or _IS_LOADED:
    from runnext_devices.cpu import _kernels as kernels
else:
    kernels = None

__all__ = ["is_available", "kernels"]

END, CALL, COMPILED, GATHER, SCATTER, SHIFT, REDUCE, UPDATE, ROUTINE = range(9)
ANY_ORDER, IN_TURN, AS_NUMPY = range(3)
NO_NODE = NO_SLOT = -1
IN_SCALARS, IN_PARTIALS = -1, -2
SHIFT_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
MAX_LOOP_ARGS = 8
SCALAR_BYTES = 32


def is_available() -> bool:
    return _IS_LOADED
