"""Whether a frame runs the user's code, a library's, a standard primitive's or our own."""

import os
import sysconfig
from enum import Enum
from functools import lru_cache
from types import FrameType

from runnext.core.lowlevel import OUR_PACKAGES

_INSTALLED = tuple(
    {f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib", "platlib")}
)
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
# These only pass a call on to a lock, so it counts as their caller's.
_PRIMITIVES = frozenset(
    {"threading", "queue", "concurrent.futures._base", "concurrent.futures.thread", "contextlib"}
)


class Origin(Enum):
    USER = "user"  # with the libraries that were asked for by name
    LIBRARY = "library"
    PRIMITIVE = "primitive"
    RUNNEXT = "runnext"


def origin_of(frame: FrameType, include: tuple[str, ...]) -> Origin:
    names = frame.f_globals
    module = str(names.get("__name__"))
    return _origin(frame.f_code.co_filename, module, "__file__" in names, include)


def caller_of(frame: FrameType, include: tuple[str, ...]) -> tuple[FrameType, Origin]:
    """The first frame, from `frame` outwards, that is not inside a standard primitive."""
    while (origin := origin_of(frame, include)) is Origin.PRIMITIVE and frame.f_back is not None:
        frame = frame.f_back
    return frame, origin


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


@lru_cache(maxsize=4096)
def _origin(file: str, module: str, has_file: bool, include: tuple[str, ...]) -> Origin:
    package = module.partition(".")[0]
    if package in OUR_PACKAGES:
        return Origin.RUNNEXT
    if module in _PRIMITIVES:
        return Origin.PRIMITIVE
    if any(is_within(module, name) for name in include):
        return Origin.USER
    if file.startswith("<"):  # typed in, unless a module or `namedtuple` has generated it
        is_library = has_file or file.startswith("<frozen") or module.startswith("namedtuple_")
    else:
        is_library = is_installed(file)
    return Origin.LIBRARY if is_library or package == "runnext_stress" else Origin.USER
