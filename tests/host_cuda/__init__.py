"""Generated CUDA kernels, compiled by the host's C++ compiler and run on one thread.

That shows their indexing and their arithmetic. It shows nothing of a GPU's own library functions.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import threading
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
_CACHE = HERE / "__pycache__" / "kernels"
_OPTIONS = ["-std=c++17", "-ffp-contract=off", "-fPIC", "-shared", "-pipe", "-w"]
_SPECIAL = {"erfcx": "erfcx", "erfinv": "erfinv", "erfcinv": "erfcinv"}
_SPECIAL |= {"normcdf": "ndtr", "normcdfinv": "ndtri"}
_ONE_GRID_AT_A_TIME = threading.Lock()


def _build(text):
    _CACHE.mkdir(parents=True, exist_ok=True)
    library = _CACHE / f"{hashlib.sha1(text.encode()).hexdigest()}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = [COMPILER, *_OPTIONS, "-xc++", "-", "-o", partial]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert not done.returncode, done.stderr[:2000]
        partial.replace(library)
    return str(library)


@cache
def _runtime():
    return ctypes.CDLL(_build((HERE / "grid.cpp").read_text()), ctypes.RTLD_GLOBAL)


@cache
def _special(name):
    import scipy.special

    function = getattr(scipy.special, _SPECIAL[name])
    callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(lambda x: function(x))
    pointer = ctypes.c_void_p.in_dll(_runtime(), f"special_{name}")
    pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
    return callback


class Library:
    def __init__(self, source):
        text = (HERE / "builtins.h").read_text() + source
        for name in re.findall(r"__global__ void \S+ (\w+)", source):
            text += f'extern "C" void run_{name}(Arguments* p) {{ {name}(*p); }}\n'
        text += 'extern "C" const unsigned argument_bytes = sizeof(Arguments);\n'
        self._runtime = _runtime()
        self._library = ctypes.CDLL(_build(text))
        self._has_barriers = "__syncthreads" in source
        self.argument_bytes = ctypes.c_uint.in_dll(self._library, "argument_bytes").value
        for name in _SPECIAL:
            if f"{name}(" in source:
                _special(name)

    def run(self, name, grid, threads, arguments):
        entry = getattr(self._library, f"run_{name}")
        with _ONE_GRID_AT_A_TIME:
            self._runtime.launch(entry, arguments, *grid, threads, self._has_barriers)
