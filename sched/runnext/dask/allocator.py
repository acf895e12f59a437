"""Keeps glibc from handing freed chunks back to the system, only to fault them in again.

It gives back the top of a heap once that is twice the largest mapped block it has seen freed.
An order that frees a few chunks together meets that bound all the time. Freeing one large block
raises it, just as freeing a large array does, and leaves a user's own settings in force.
"""

import ctypes
import sys
from functools import cache

_BLOCK = 31 << 20  # glibc learns nothing from a block of 32 MiB or more


@cache
def keep_freed_chunks() -> None:
    """The block is never touched. It is not an array, which `tracemalloc` would count."""
    if sys.platform == "linux":
        library = ctypes.CDLL(None)
        if hasattr(library, "gnu_get_libc_version"):
            library.malloc.restype = ctypes.c_void_p
            library.free(ctypes.c_void_p(library.malloc(ctypes.c_size_t(_BLOCK))))
