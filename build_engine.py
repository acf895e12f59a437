"""Builds the native engine's C extensions in place.

As a script it needs only setuptools, and a warning is an error. As hatch's build hook it lets an
install go on without the engine, unless `RUNNEXT_COMPILED` is 1.
"""

import os
import runpy
import sysconfig
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import Distribution, Extension

ROOT = Path(__file__).resolve().parent
# Each is made from all the C files of its folder, under this source root.
MODULES = {"runnext.core.native._queues": "sched", "runnext_devices.cpu._kernels": "devices"}
# A contracted multiply and add rounds once, where NumPy rounds twice.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]

# Run and not imported, since its package needs NumPy.
_LOADER = runpy.run_path(str(ROOT / "devices/runnext_devices/extensions.py"))


def build(*, is_strict: bool) -> dict[Path, Path]:
    """Build what is stale. Returns each binary, and its path in a wheel."""
    binaries = {}
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    for name, source_root in MODULES.items():
        relative = Path(name.replace(".", "/") + suffix)
        binary = ROOT / source_root / relative
        if any(binary.parent.glob("*.c")):
            _build_one(name, binary, is_strict)
            binaries[binary] = relative
    return binaries


def _build_one(name: str, binary: Path, is_strict: bool) -> None:
    """The file appears whole or not at all."""
    options = zlib.crc32(" ".join([*FLAGS, os.environ.get("CFLAGS", "")]).encode())
    # The end is open, so that a strict build also serves where a lenient one would.
    stamp = f"{_LOADER['stamp_of'](binary.parent)} {options:08x} {'strict' * is_strict}"
    if binary.exists() and stamp.encode() in binary.read_bytes():
        return
    with TemporaryDirectory(prefix="build-", dir=ROOT) as scratch:
        stamp_file = Path(scratch, "stamp.c")
        stamp_file.write_text(f'__attribute__((used)) const char stamp[] = "{stamp}";\n')
        sources = [*sorted(binary.parent.glob("*.c")), stamp_file]
        extension = Extension(
            name,
            [str(source) for source in sources],
            extra_compile_args=[*FLAGS, "-pthread", *["-Werror"] * is_strict],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
        distribution = Distribution({"ext_modules": [extension]})
        command = distribution.get_command_obj("build_ext")
        command.build_lib = command.build_temp = scratch
        distribution.run_command("build_ext")
        [built] = command.get_outputs()
        os.replace(built, binary)


if __name__ == "__main__":
    if _LOADER["demand"]() is not False:
        for path in build(is_strict=True):
            print(path.relative_to(ROOT))
else:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class BuildEngine(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if (is_demanded := _LOADER["demand"]()) is False:
                return
            try:
                binaries = build(is_strict=False)
            except Exception as error:
                if is_demanded:
                    raise
                self.app.display_warning(f"runnext will run without its native engine: {error}")
                return
            if version != "editable":
                build_data["force_include"].update({str(k): str(v) for k, v in binaries.items()})
                build_data.update(pure_python=False, infer_tag=True)
