"""Puts the compiled methods on their classes."""

from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from runnext_compiled.sources import HOT, MODULE, binary_path, wanted


class Replaced(NamedTuple):
    owner: type
    name: str
    source: Callable[..., Any]


# By the compiled function. Filled once, while runnext is imported; empty in the plain form.
REPLACED: dict[object, Replaced] = {}


def load() -> None:
    """With no binary that matches the sources, they run as they are."""
    if REPLACED or (is_demanded := wanted()) is False:
        return
    places = [
        (getattr(import_module(module), owner), name)
        for module, owners in HOT.items()
        for owner, names in owners.items()
        for name in names
    ]
    try:
        functions = functions_in(binary_path())
    except (ImportError, OSError) as error:
        if is_demanded:
            raise ImportError(
                "RUNNEXT_COMPILED is 1, but the compiled form cannot be loaded. It must match the "
                "source and this Python, so install runnext again where there is a C compiler"
            ) from error
        return
    for (owner, name), function in zip(places, functions, strict=True):
        source = vars(owner)[name]
        REPLACED[function] = Replaced(owner, name, source)
        setattr(owner, name, update_wrapper(function, source))


def functions_in(binary: Path) -> list[Callable[..., Any]]:
    spec = spec_from_file_location(MODULE, binary)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    # A binary runs once in a process, so a later import would get the first one's globals.
    if (functions := vars(module).pop("METHODS", None)) is None:
        raise ImportError("an earlier import of runnext in this process has the compiled form")
    return list(functions)


def source_of(function: Any) -> Any:
    """The Python function, whether or not this is the compiled one."""
    return REPLACED[function].source if function in REPLACED else function
