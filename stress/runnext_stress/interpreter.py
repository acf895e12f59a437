"""Starting a child process on the same Python as this one."""

import sys


def same_python() -> list[str]:
    """The start of a command. The child has our `-X` options, and ignores its current folder."""
    options = [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]
    return [sys.executable, *options, "-P"]
