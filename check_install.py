"""Installs runnext as a user would, and runs the demo and `runnext stress` outside the checkout.

`make wheel-check` runs this. It needs only the standard library, and tries the Python that runs it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent
PIP_INSTALL = ("python", "-m", "pip", "install", "--quiet", "--no-compile")


class Sandbox:
    """An empty folder with a new virtual environment, which cannot import from the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bin = folder / "venv/bin"
        venv.create(self._bin.parent, with_pip=True, symlinks=True)
        if git := shutil.which("git"):
            (self._bin / "git").symlink_to(git)

    def run(self, *command: str | Path, has_compiler: bool = False) -> str:
        """Gives its output. Unless it has the compiler, `PATH` holds only Python's and git."""
        unset = ("PYTHONPATH", "PYTHON_GIL", "RUNNEXT_COMPILED", *["CC"] * (not has_compiler))
        variables = {name: value for name, value in os.environ.items() if name not in unset}
        variables["PATH"] = os.pathsep.join([str(self._bin), *[os.environ["PATH"]] * has_compiler])
        print("$", *command, flush=True)
        done = subprocess.run(
            command, cwd=self.folder, env=variables, stdout=subprocess.PIPE, text=True
        )
        if done.returncode:
            sys.exit(f"{done.stdout}That command ended with status {done.returncode}.")
        return done.stdout


def install_wheel(sandbox: Sandbox, has_compiler: bool) -> None:
    """`build` makes the sdist, and then the wheel from that. Installing it needs no compiler."""
    sandbox.run(*PIP_INSTALL, "build")
    sandbox.run("python", "-m", "build", "--outdir", "dist", ROOT, has_compiler=has_compiler)
    [wheel] = sandbox.folder.glob("dist/*.whl")
    sandbox.run(*PIP_INSTALL, f"{wheel}[demo]")


def install_from_git(sandbox: Sandbox, has_compiler: bool) -> None:
    """This installs the latest commit, and not the working tree."""
    sandbox.run(*PIP_INSTALL, f"git+{ROOT.as_uri()}", has_compiler=has_compiler)
    sandbox.run(*PIP_INSTALL, "runnext[demo]")  # only adds the extra


def try_out(sandbox: Sandbox, expects_engine: bool) -> None:
    print(sandbox.run("python", "-m", "runnext", "--version"))
    shutil.copy(ROOT / "examples/kmeans.py", sandbox.folder)
    print(sandbox.run("python", "kmeans.py", "--iterations", "2"))
    report = json.loads(sandbox.run("runnext", "stress", "--runs", "3", "--json"))
    if report["compiled"] != expects_engine:
        sys.exit(f"The native engine should be {'on' if expects_engine else 'off'}, but is not.")
    print("Passed:", *(f"{name}={report[name]}" for name in ("python", "gil", "compiled", "numpy")))


def main() -> None:
    installers = {"sdist": install_wheel, "git": install_from_git}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=installers, default="sdist")
    parser.add_argument("--compiler", choices=["yes", "no"], default="yes")
    options = parser.parse_args()
    has_compiler = options.compiler == "yes"
    with TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder))
        installers[options.source](sandbox, has_compiler)
        try_out(sandbox, expects_engine=has_compiler)


if __name__ == "__main__":
    main()
