"""What `runnext race` runs as `__main__`: a file, or a module as under `python -m`."""

import importlib.util
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from runnext_stress.quoting import not_an_option


class BadTarget(Exception):
    """It cannot be found, or is not Python."""


@dataclass(frozen=True)
class Target:
    name: str  # marks its tokens
    words: tuple[str, ...]  # name it to `python` and to `runnext race`
    argv0: str
    folder: Path  # comes first in `sys.path`
    code: CodeType
    spec: ModuleSpec | None = None

    def new_module(self) -> ModuleType:
        module = ModuleType("__main__")
        module.__file__ = self.code.co_filename
        if (spec := self.spec) is not None:
            module.__spec__, module.__loader__, module.__package__ = spec, spec.loader, spec.parent
        return module


def file_target(path: Path) -> Target:
    try:
        code = compile(path.read_bytes(), str(path.absolute()), "exec", dont_inherit=True)
    except FileNotFoundError:
        raise BadTarget(f"the file {str(path)!r} does not exist") from None
    except OSError as error:
        raise BadTarget(f"{str(path)!r} cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise BadTarget(f"it is not valid Python: {error}") from None
    return Target(path.name, (not_an_option(str(path)),), str(path), path.resolve().parent, code)


def module_target(name: str) -> Target:
    """Imports the packages above it, so the current folder must be on `sys.path`."""
    if not all(name.split(".")) or name.startswith("-") or name in sys.builtin_module_names:
        raise BadTarget(f"{name!r} is not a module that can be run")
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
            if spec is None:
                raise BadTarget(f"the package {name!r} has no __main__.py")
        if spec is None:
            raise BadTarget(f"there is no module named {name!r}")
        code = getattr(spec.loader, "get_code", lambda name: None)(spec.name)
    except BadTarget:
        raise
    except SyntaxError as error:
        raise BadTarget(f"it is not valid Python: {error}") from None
    except Exception as error:  # the packages are the user's code
        raise BadTarget(f"{name!r} cannot be imported: {error!r}") from None
    if code is None:
        raise BadTarget(f"the module {name!r} has no Python code")
    return Target(name, ("-m", name), code.co_filename, Path.cwd(), code, spec)
