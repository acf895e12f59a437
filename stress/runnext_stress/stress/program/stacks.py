"""Asking a run's Python processes where they hang. `startup/sitecustomize.py` answers."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_STARTUP = Path(__file__).with_name("startup")


class Stacks:
    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="runnext-stress-", ignore_cleanup_errors=True)
        self._asked: list[int] = []

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        return {"PYTHONPATH": path, "_RUNNEXT_STRESS_DUMPS": self._folder.name}

    def ask(self, group: int) -> None:
        """Only those that listen. The signal would end any other, and so perhaps the hang."""
        names = (path.name for path in Path(self._folder.name).glob("*"))
        for pid in sorted(int(name) for name in names if name.isdecimal()):
            with suppress(OSError):  # it has ended
                if os.getpgid(pid) == group:
                    os.kill(pid, signal.SIGUSR2)
                    self._asked.append(pid)

    def are_pending(self) -> bool:
        return any(Path(self._folder.name, str(pid)).exists() for pid in self._asked)

    def are_complete(self) -> bool:
        return bool(self._asked) and not self.are_pending()

    def read(self) -> bytes:
        return b"".join(
            b"Process %d:\n%s\n" % (pid, path.read_bytes().rstrip())
            for pid in self._asked
            for path in (Path(self._folder.name, name) for name in (f"{pid}", f"{pid}.done"))
            if path.exists()
        )

    def close(self) -> None:
        self._folder.cleanup()
