"""Whether the native engine's C extensions are used. The build script runs this file too."""

import os
import zlib
from importlib import import_module
from pathlib import Path


def demand() -> bool | None:
    """`RUNNEXT_COMPILED`: True to insist on the engine, False to do without, None for either."""
    value = os.environ.get("RUNNEXT_COMPILED", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"RUNNEXT_COMPILED must be 0 or 1, not {value!r}")
    return value == "1" if value else None


def stamp_of(folder: Path) -> str:
    """A checksum of the C sources in a folder. A binary that was built from them contains it."""
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]")))
    return f"runnext sources {zlib.crc32(sources):08x}"


def load(name: str) -> bool:
    """Import an extension if it is to be used, and say whether it is."""
    if (is_demanded := demand()) is False:
        return False
    try:
        binary = Path(import_module(name).__file__ or "")
        # After an edit or a pull, an old binary could misread what Python hands it.
        if stamp_of(binary.parent).encode() not in binary.read_bytes():
            raise ImportError(f"{binary.name} was built from other sources")
    except (ImportError, OSError) as error:
        if is_demanded:
            raise ImportError(
                f"RUNNEXT_COMPILED is 1, but {name} cannot be loaded. Install runnext again "
                "where there is a C compiler, or in a checkout run `make compile`"
            ) from error
        return False
    return True
