"""Makes the binary. Needs Cython, setuptools and a C compiler."""

import os
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from Cython.Build import cythonize
from setuptools import Distribution, Extension

from runnext_compiled.methods import Method, methods_in
from runnext_compiled.sources import BINARY_PATTERN, HOME, HOT, MODULE, binary_path, file_of
from runnext_compiled.translate import translate


def build() -> Path:
    """In place, unless it is there already. Stale ones are removed."""
    target = binary_path()
    if not target.exists():
        sources = {module: file_of(module).read_text("utf-8") for module in HOT}
        methods = [x for module in HOT for x in methods_in(module, sources[module], HOT[module])]
        compile_into(target, methods)
    for stale in set(HOME.glob(BINARY_PATTERN)) - {target}:
        stale.unlink()
    return target


def compile_into(target: Path, methods: list[Method]) -> None:
    """The file appears whole or not at all."""
    with TemporaryDirectory(prefix="build-", dir=target.parent) as scratch, chdir(scratch):
        Path("hot_path.pyx").write_text(translate(methods), "utf-8")
        extension = Extension(
            MODULE, ["hot_path.pyx"], include_dirs=[str(HOME)], extra_compile_args=["-O2", "-g0"]
        )
        in_c = cythonize(extension, quiet=True)  # type: ignore[no-untyped-call]
        distribution = Distribution({"ext_modules": in_c})
        distribution.run_command("build_ext")
        [built] = distribution.get_command_obj("build_ext").get_outputs()
        os.replace(built, target)
