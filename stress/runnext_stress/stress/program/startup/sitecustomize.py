"""Lets every Python process of a stressed program say where it hangs.

Python imports this as it starts, since its folder leads `PYTHONPATH`. That may be another
Python, without runnext. Each process has a file named after its id, which a signal fills.
Standard error would not do: pytest redirects it, and a program may flood it.
"""

import faulthandler
import os
import signal
import sys

_FOLDER = os.environ.get("_RUNNEXT_STRESS_DUMPS", "")


def _path() -> str:
    return os.path.join(_FOLDER, str(os.getpid()))


def _listen() -> None:
    try:
        file = os.open(_path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:  # the run is over, or this process may not write there
        return
    # The stacks come from C, so they come even while a thread keeps the GIL.
    faulthandler.register(signal.SIGUSR2, file, chain=True)
    signal.siginterrupt(signal.SIGUSR2, True)  # or a wait on a lock would put off `_finish`


def _finish(*_: object) -> None:
    dump = getattr(sys.modules.get("runnext"), "dump", None)
    try:
        if dump is not None:
            with open(_path(), "ab") as file:
                file.write(b"\n" + dump().encode(errors="backslashreplace"))
        os.rename(_path(), _path() + ".done")
    except OSError:  # the signal was not ours
        pass


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if _FOLDER:
        signal.signal(signal.SIGUSR2, _finish)
        _listen()
        os.register_at_fork(after_in_child=_listen)
    _run_the_hidden_sitecustomize()
