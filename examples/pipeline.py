"""Standardize the columns of every .npy file in a folder, in bounded memory.

One task reads, several compute and one writes. The channels between them are bounded, so a fast
reader waits for a slow writer, and only a few arrays exist at once however many files there are.
The stages run in a group, so a failure in any of them, or Ctrl-C, stops the others.
See docs/channels.md.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import runnext


def standardize(array):
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(f"expected rows of real numbers, not {array.dtype} of shape {array.shape}")
    spread = array.std(axis=0, dtype=float)
    return (array - array.mean(axis=0, dtype=float)) / np.where(spread == 0, 1, spread)


def read(paths, loaded):
    for path in paths:
        try:
            with runnext.blocking():  # lets another task use the worker during the read
                array = np.load(path)
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"{path.name}: {error}") from error
        loaded.send((path.name, array))
    loaded.close()


def compute(loaded, computed):
    for name, array in loaded:
        try:
            computed.send((name, standardize(array)))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error


def write(computed, folder):
    count = 0
    for name, array in computed:
        with runnext.blocking():
            np.save(folder / name, array)
        count += 1
    return count


def run(paths, folder, workers, depth):
    loaded, computed = runnext.Channel(depth), runnext.Channel(depth)
    with runnext.Executor(workers) as ex, ex.group() as group:
        group.submit(read, paths, loaded)
        computers = [group.submit(compute, loaded, computed) for _ in range(workers)]
        # Several tasks send to `computed`, so it is closed only after all of them have finished.
        group.options(after=computers).submit(computed.close)
        written = group.submit(write, computed, folder)
    return written.result()


def convert(source, target, workers, depth):
    try:
        target.mkdir(parents=True, exist_ok=True)
        count = run(sorted(source.glob("*.npy")), target, workers, depth)
    except* (OSError, ValueError) as errors:
        for error in errors.exceptions:
            typer.echo(f"error: {error}", err=True)
        count = None
    if count is None:  # before Python 3.11.4, `except*` would wrap an Exit in an ExceptionGroup
        raise typer.Exit(1)
    print(f"wrote {count} files")


def main(
    source: Annotated[Path | None, typer.Argument(exists=True, file_okay=False)] = None,
    target: Annotated[Path | None, typer.Argument(file_okay=False)] = None,
    workers: Annotated[int, typer.Option(min=1, help="Tasks that compute.")] = 2,
    depth: Annotated[int, typer.Option(min=0, help="Arrays that each channel holds.")] = 2,
):
    """Standardize each array in SOURCE into TARGET. With no folders, use random sample files."""
    if source is None:
        with tempfile.TemporaryDirectory() as name:
            folder, rng = Path(name), np.random.default_rng(0)
            for number in range(24):
                np.save(folder / f"{number}.npy", rng.random((2000, 100)))
            convert(folder, folder / "standardized", workers, depth)
    elif target is None or target.resolve() == source.resolve():
        raise typer.BadParameter("give another folder for the results", param_hint="TARGET")
    else:
        convert(source, target, workers, depth)


if __name__ == "__main__":
    typer.run(main)
