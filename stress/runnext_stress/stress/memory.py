"""Resident memory, and whether it grows over a process's rounds."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MIN_ROUNDS = 20
# The bounded caches of ops and programs take this long to fill, and the heap to reach its size.
_WARM_UP_ROUNDS = 120

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# Until this is called, glibc keeps freed memory in each thread's arena, which looks like a leak.
_trim = getattr(_LIBC, "malloc_trim", None)
_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 1 << 20


class Growth(NamedTuple):
    rounds: int
    early_bytes: int
    late_bytes: int


def unmap_large_blocks_when_freed() -> None:
    """Call it once in a process whose memory will be measured.

    Once a large block has been freed, glibc takes later ones from its arenas, and leaves up to
    twice that size at the top of each, where `malloc_trim` does not reach. With many threads, that
    is tens of MiB that come and go. A fixed threshold turns this off.
    """
    if _LIBC is not None and _trim is not None:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def resident_bytes() -> int:
    """Now on Linux, the peak so far on other Unixes, and 0 on Windows."""
    if sys.platform == "linux":
        if _trim is not None:
            _trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def growth(samples: Sequence[int]) -> Growth | None:
    """The least of the tenth after the warm-up and of the last tenth.

    Rounds differ, and a leak lifts the floor. The warm-up takes at most half of a short run.
    """
    if len(samples) < MIN_ROUNDS or not all(samples):
        return None
    tenth = len(samples) // 10
    start = max(tenth, min(_WARM_UP_ROUNDS, len(samples) // 2))
    return Growth(len(samples), min(samples[start : start + tenth]), min(samples[-tenth:]))


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
