"""One address for each byte of a mapped file, however many maps there are of it.

That address is the byte's offset from the file's *origin*, which lies far above all real memory.
So footprints in two maps of one file overlap just where the maps share bytes.
"""

import os
import weakref
from functools import partial
from mmap import PAGESIZE, mmap
from typing import Any

import numpy as np

from runnext.memory.layout import Array, address

_MAPS = "/proc/self/maps"
_FIRST_ORIGIN = 1 << 61
_ORIGINS = (1 << 60) // PAGESIZE

# By the id of what keeps the memory mapped: the reference that removes the entry, and the shift.
_shifts: dict[int, tuple[object, int]] = {}


def common_address(array: Array) -> int:
    """An address to compare, and never to read."""
    return address(array) + shift_of(array)


def shift_of(array: Array) -> int:
    """What to add to this array's real addresses. It is 0 unless they map a file."""
    anchor, owner = array, array.base
    while owner is not None:
        if isinstance(owner, np.ndarray):
            anchor, owner = owner, owner.base
        elif isinstance(base := getattr(owner, "base", None), np.ndarray):  # as from as_strided
            owner = base
        else:
            return _shift_of_foreign(anchor, owner)
    return 0


def _shift_of_foreign(anchor: Array, owner: Any) -> int:
    """Any exporter may lie over a map, such as DLPack's, and must then agree with that map."""
    if isinstance(owner, memoryview):
        try:
            owner = owner.obj
        except ValueError:  # released
            pass
        if isinstance(owner, np.ndarray):
            return shift_of(owner)
    # CuPy's is pinned memory, in which every result arrives from a card.
    is_cupys = str(type(owner).__module__).startswith("cupy")
    if is_cupys or isinstance(owner, bytes | bytearray) or not anchor.size:
        return 0
    keeper = owner if isinstance(owner, mmap) else anchor
    if (known := _shifts.get(id(keeper))) is None:
        try:
            shift = _ask_kernel(address(anchor))
        except OSError:
            shift = _ask_memmap(anchor)
        # The callback is no Python function, so Ctrl-C cannot leave a stale entry.
        known = weakref.ref(keeper, partial(_shifts.pop, id(keeper))), shift
        _shifts[id(keeper)] = known
    return known[1]


def _ask_kernel(target: int) -> int:
    """Linux knows the file, even if it has been renamed or deleted."""
    with open(_MAPS, "rb") as maps:
        line = next((line for line in maps if target < _end_of(line)), b"")
    fields = line.split(maxsplit=5)
    if len(fields) < 6 or not _is_file(fields[5]):
        return 0
    span, _, offset, device, inode, _ = fields
    return _origin(device, inode) + int(offset, 16) - int(span.partition(b"-")[0], 16)


def _end_of(line: bytes) -> int:
    return int(line[line.index(b"-") + 1 : line.index(b" ")], 16)


def _is_file(path: bytes) -> bool:
    """Two maps of a device, such as /dev/zero, need not share anything."""
    is_device = path.startswith(b"/dev/") and not path.startswith((b"/dev/shm/", b"/dev/hugepages"))
    return path.startswith(b"/") and not is_device


def _ask_memmap(anchor: Array) -> int:
    if not isinstance(anchor, np.memmap) or anchor.filename is None:
        return 0
    try:
        status = os.stat(anchor.filename)
    except OSError:
        return 0
    return _origin(status.st_dev, status.st_ino) + anchor.offset - address(anchor)


def _origin(device: object, inode: object) -> int:
    """A hash needs no table of files. Two files of a gigabyte meet once in 500 million pairs."""
    return _FIRST_ORIGIN + hash((device, inode)) % _ORIGINS * PAGESIZE
