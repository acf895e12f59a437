"""Captures what a script prints, even if it closes or replaces its streams."""

import io
import os
import weakref
from contextlib import suppress
from tempfile import TemporaryFile


class _LastingFile(io.FileIO):
    """A script may close its stream or its descriptor, and the next run needs both."""

    _lent: int | None = None  # a copy of the descriptor, which is the script's to close

    def close(self) -> None:
        pass

    def fileno(self) -> int:
        with suppress(OSError):
            if self._lent is not None and os.path.sameopenfile(self._lent, super().fileno()):
                return self._lent
        self._lent = os.dup(super().fileno())
        return self._lent


class Capture:
    """One real file for all runs, as a logging handler keeps it and a subprocess needs it."""

    def __init__(self) -> None:
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        self._writer = _LastingFile(self._file.fileno(), "w", closefd=False)
        weakref.finalize(self._writer, self._file.close).atexit = False

    def restart(self) -> io.TextIOWrapper:
        """Empties the file. The stream is new, as a script may detach or reconfigure its own."""
        self._file.truncate(self._file.seek(0))
        return io.TextIOWrapper(self._writer, "utf-8", "backslashreplace", write_through=True)

    def lines(self) -> list[str]:
        self._file.seek(0)
        return self._file.read().decode(errors="replace").splitlines()
