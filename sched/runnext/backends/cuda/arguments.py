"""A kernel's one argument: a struct of 8-byte words, which costs a launch less than many would."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.backends.cuda.expressions import part, register_type
from runnext.graph.ir import Scalar

_FORMATS = {"b": "?7x", "i": "q", "u": "Q"}


class Arguments:
    """Each method adds a field, and returns its name in the kernel."""

    def __init__(self) -> None:
        self._integers: list[tuple[str, int]] = []
        self._pointers: list[tuple[str, int, int]] = []
        self._scalars: dict[Scalar, str] = {}
        self._format = ""  # of the scalars

    def integer(self, kind: str, value: int) -> str:
        self._integers.append((kind, value))
        return f"p.n{len(self._integers) - 1}"

    def pointer(self, kind: str, block: int, offset: int) -> str:
        self._pointers.append((kind, block, offset))
        return f"p.a{len(self._pointers) - 1}"

    def scalar(self, scalar: Scalar) -> str:
        dtype = scalar.dtype
        if scalar not in self._scalars:
            self._scalars[scalar] = f"s{len(self._scalars)}"
            word = _FORMATS.get(dtype.kind) or ("d" if part(dtype).itemsize == 8 else "f4x")
            self._format += word * (2 if dtype.kind == "c" else 1)
        name = f"p.{self._scalars[scalar]}"
        return f"{register_type(dtype)}{{{name}, {name}i}}" if dtype.kind == "c" else name

    def declaration(self) -> str:
        fields = [f"{kind} n{at}" for at, (kind, _) in enumerate(self._integers)]
        fields += [f"{kind}* a{at}" for at, (kind, _, _) in enumerate(self._pointers)]
        for (_, dtype), name in self._scalars.items():
            names = [name, f"{name}i"] if dtype.kind == "c" else [name]
            fields += [f"{register_type(part(dtype))} {x}" for x in names]
        return "".join(
            ["struct Arguments {\n", *[f"    alignas(8) {x};\n" for x in fields], "};\n"]
        )

    def pointers(self, first_word: int) -> list[tuple[int, int, int]]:
        """The word, the block and the offset of each, if the struct starts at `first_word`."""
        numbered = enumerate(self._pointers, first_word + len(self._integers))
        return [(word, block, offset) for word, (_, block, offset) in numbered]

    def pack(self, addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
        """As an array of one element, which CuPy passes by value."""
        words: list[Any] = [value for _, value in self._integers]
        words += [addresses[block] + offset for _, block, offset in self._pointers]
        integers = len(words)
        for slot, dtype in self._scalars:
            value = dtype.type(scalars[slot])
            words += (value.real, value.imag) if dtype.kind == "c" else (value,)
        packed = struct.pack(f"<{integers}q{self._format}", *words)
        return np.frombuffer(packed, (np.void, len(packed)))
