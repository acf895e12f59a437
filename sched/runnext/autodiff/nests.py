"""Nests: values in lists, tuples and dicts, to any depth."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | tuple | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from leaves(item)
    else:
        yield nest


def with_leaves(nest: Any, values: Iterator[Any]) -> Any:
    """A nest of the same structure, whose leaves are the next of `values`."""
    if isinstance(nest, Mapping):
        return {key: with_leaves(item, values) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        kind = getattr(nest, "_make", list if isinstance(nest, list) else tuple)
        return kind([with_leaves(item, values) for item in nest])
    return next(values)
