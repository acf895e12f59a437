"""Which methods are compiled, and the name of the binary that matches them as they stand.

A compiled method does what its source says, with these differences:

- It reads its module's globals once, at import.
- It has no frame, so `_getframe(1)` is the nearest Python caller.
- It finds another hot method on the class, whatever the instance's `__dict__` holds.
- It is no `FunctionType`, and tracebacks and argument errors name its translation.
- Only the Python code that it calls handles signals, gives up the GIL, or frees what other threads
  dropped. So every sleep and every endless loop must go through some: `Bell.wait` and `Latch.block`
  stay Python, and for a worker's loop `Finder._should_step_down` and `Cost.learn`.
"""

import hashlib
import os
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

HOT = {
    "runnext.core.submitter": {"Submitter": ["submit"]},
    "runnext.core.future": {
        "Future": ["result", "_announce", "_listen", "_wait"],
        "_DoneLatch": ["_on_done"],
    },
    "runnext.core.task": {"Task": ["__init__", "_on_done", "_take_inputs", "_platform", "_tracer"]},
    "runnext.core.scheduler": {"Scheduler": ["submit", "enqueue"]},
    "runnext.core.run_queue": {"RunQueue": ["put", "put_next", "take_slot"]},
    "runnext.core.finder": {"Finder": ["next_task", "_steal"]},
    "runnext.core.runner": {"Runner": ["_work", "_execute"]},
    "runnext.core.pool": {
        "Pool": [
            *("has_work", "notify", "wake", "park", "unpark", "take_idle", "release"),
            *("hand_over", "_is_surplus"),
        ]
    },
    "runnext.core.blas_share": {"BlasPolicy": ["on_waking"]},
    "runnext.tracing.recorder": {"Recorder": ["submit", "start", "finish"]},
    "runnext_devices.waiting": {"Bell": ["__init__", "ring"], "Latch": ["__init__", "set"]},
}

MODULE = "runnext_compiled.hot_path"
HOME = Path(__file__).parent
BINARY_PATTERN = f"hot_path-*{EXTENSION_SUFFIXES[0]}"


def wanted() -> bool | None:
    """Whether `RUNNEXT_COMPILED` demands the compiled form or forbids it. None if unset."""
    value = os.environ.get("RUNNEXT_COMPILED", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"RUNNEXT_COMPILED must be 0 or 1, not {value!r}")
    return value == "1" if value else None


def file_of(module: str) -> Path:
    """Without importing it: the build has none of its dependencies."""
    package, *rest = module.split(".")
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise FileNotFoundError(f"no source for {module}")
    return Path(spec.origin).parent.joinpath(*rest).with_suffix(".py")


def binary_path() -> Path:
    """Its name holds a digest of all that it is made from, so a stale one is never found."""
    digest = hashlib.sha256()
    for file in (*map(file_of, HOT), *sorted(HOME.glob("*.py")), HOME / "attributes.h"):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return HOME / BINARY_PATTERN.replace("*", digest.hexdigest()[:16])
