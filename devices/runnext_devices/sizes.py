"""Sizes in bytes, as users write and read them."""

import re
from fractions import Fraction
from math import inf

_SIZE = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*([A-Za-z]*)")
_DECIMAL = ("kilo", "mega", "giga", "tera", "peta", "exa")
_BINARY = ("kibi", "mebi", "gibi", "tebi", "pebi", "exbi")
_UNITS: dict[str, int] = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{
        unit: 1000**power
        for power, x in enumerate(_DECIMAL, 1)
        for unit in (f"{x[0]}b", f"{x}byte", f"{x}bytes")
    },
    **{
        unit: 1024**power
        for power, x in enumerate(_BINARY, 1)
        for unit in (f"{x[0]}i", f"{x[0]}ib", f"{x}byte", f"{x}bytes")
    },
}


def parse_size(name: str, size: float | str) -> int:
    count = _read(name, size) if isinstance(size, str) else size
    if not 1 <= count < inf:
        raise ValueError(f"{name} must be at least one byte, and finite; got {size}")
    return int(count)


def format_size(count: int) -> str:
    if count < 1000:
        return f"{count} byte{'s' * (count != 1)}"
    power = min((len(str(count)) - 1) // 3, len(_DECIMAL))
    return f"{round(count / 1000**power, 2):g} {_DECIMAL[power - 1][0].upper()}B"


def _read(name: str, text: str) -> Fraction:
    if (match := _SIZE.fullmatch(text.strip())) is None:
        cause = "a comma is ambiguous" if "," in text else "it is not one number and a unit"
    elif (cause := _objection_to(match[2])) == "":
        return Fraction(match[1]) * _UNITS[match[2].lower()]
    raise ValueError(f"{name} must be a size such as '512 MiB' or '4GB', not {text!r}: {cause}")


def _objection_to(unit: str) -> str:
    if unit.lower() not in _UNITS:
        if len(unit) == 1 and f"{unit.lower()}b" in _UNITS:
            return f"{unit!r} could mean {unit.upper()}B or {unit.upper()}iB"
        return f"{unit!r} is no unit of bytes"
    # In "gb" the case says nothing, but in "Gb" it was chosen.
    if unit.endswith("b") and not unit.islower():
        return f"{unit!r} could mean bits; for bytes, write {unit[:-1]}B"
    return ""
