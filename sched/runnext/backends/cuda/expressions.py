"""Each elementwise function in CUDA C++, for each kind of number that it has there.

`{0}`, `{1}` and `{2}` are the inputs, and `{T}` the type of the first. An expression's value is
converted to the result's type. The helpers are in `prelude.cuh` and `complex_functions.cuh`.
"""

from collections.abc import Sequence

import numpy as np

from runnext.graph.ir import DType, Map, Node

_PI = "3.14159265358979323846"


def _scaled(number: str, factor: str) -> str:
    return f"{number} * decltype({{0}}.re)({factor})"


def _real(name: str) -> dict[str, str]:
    return {"f": f"{name}({{0}})"}


def _analytic(name: str) -> dict[str, str]:
    return {**_real(name), "c": f"complex_{name}({{0}})"}


def _rounding(name: str) -> dict[str, str]:
    return {"bi": "{0}", **_real(name)}


_ANY = "bifc"
_TO_RADIANS, _TO_DEGREES = (
    {"f": f"{{0}} * ({{T}}({a}) / {{T}}({b}))"} for a, b in ((_PI, "180"), ("180", _PI))
)
_FLOOR_DIVIDE = {"i": "int_floor_divide({0}, {1})", "f": "float_floor_divide({0}, {1})"}
_REMAINDER = {"i": "int_remainder({0}, {1})", "f": "float_remainder({0}, {1})"}
_POWER = {"i": "int_power({0}, {1})", "f": "pow({0}, {1})", "c": "complex_power({0}, {1})"}

# By name, and then by kinds: bool, integer, float and complex. `name.n` is a ufunc's nth output.
_TABLE: dict[str, dict[str, str]] = {
    "identity": {_ANY: "{0}"},
    "positive": {_ANY: "{0}"},
    "where": {"b": "{0} ? {1} : {2}"},
    "clip": {"bif": "minimum(maximum({0}, {1}), {2})"},
    "add": {"b": "{0} | {1}", "i": "wide({0}) + wide({1})", "fc": "{0} + {1}"},
    "subtract": {"i": "wide({0}) - wide({1})", "fc": "{0} - {1}"},
    "multiply": {"b": "{0} & {1}", "i": "wide({0}) * wide({1})", "fc": "{0} * {1}"},
    "square": {"i": "wide({0}) * wide({0})", "fc": "{0} * {0}"},
    "negative": {"i": "0 - wide({0})", "fc": "-{0}"},
    "divide": {"fc": "{0} / {1}"},
    "reciprocal": {"f": "1 / {0}", "c": "complex_reciprocal({0})"},
    "floor_divide": _FLOOR_DIVIDE,
    "remainder": _REMAINDER,
    "divmod.0": _FLOOR_DIVIDE,
    "divmod.1": _REMAINDER,
    "fmod": {"i": "int_fmod({0}, {1})", "f": "fmod({0}, {1})"},
    "power": _POWER,
    "float_power": _POWER,
    "gcd": {"i": "gcd({0}, {1})"},
    "lcm": {"i": "lcm({0}, {1})"},
    "absolute": {"b": "{0}", "i": "magnitude({0})", "f": "fabs({0})", "c": "hypot({0}.re, {0}.im)"},
    "conjugate": {"if": "{0}", "c": "{T}{{{0}.re, -{0}.im}}"},
    "sign": {"if": "is_nan({0}) ? {0} : {T}(({0} > 0) - ({0} < 0))", "c": "complex_sign({0})"},
    "heaviside": {"f": "is_nan({0}) ? {0} : {0} == 0 ? {1} : {T}({0} > 0)"},
    "maximum": {_ANY: "maximum({0}, {1})"},
    "minimum": {_ANY: "minimum({0}, {1})"},
    "fmax": {_ANY: "maximum_number({0}, {1})"},
    "fmin": {_ANY: "minimum_number({0}, {1})"},
    "equal": {_ANY: "equal({0}, {1})"},
    "not_equal": {_ANY: "!equal({0}, {1})"},
    "less": {_ANY: "less({0}, {1})"},
    "less_equal": {_ANY: "less_equal({0}, {1})"},
    "greater": {_ANY: "less({1}, {0})"},
    "greater_equal": {_ANY: "less_equal({1}, {0})"},
    "isnan": {_ANY: "is_nan({0})"},
    "isinf": {"bi": "false", **_real("isinf"), "c": "isinf({0}.re) || isinf({0}.im)"},
    "isfinite": {"bi": "true", **_real("isfinite"), "c": "isfinite({0}.re) && isfinite({0}.im)"},
    "logical_and": {"b": "{0} & {1}"},
    "logical_or": {"b": "{0} | {1}"},
    "logical_xor": {"b": "{0} != {1}"},
    "logical_not": {"b": "!{0}"},
    "bitwise_and": {"bi": "{0} & {1}"},
    "bitwise_or": {"bi": "{0} | {1}"},
    "bitwise_xor": {"bi": "{0} ^ {1}"},
    "invert": {"b": "!{0}", "i": "~{0}"},
    "bitwise_count": {"i": "__popcll(magnitude({0}))"},
    "left_shift": {"i": "left_shift({0}, {1})"},
    "right_shift": {"i": "right_shift({0}, {1})"},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "rint": {**_real("rint"), "c": "{T}{{rint({0}.re), rint({0}.im)}}"},
    "modf.0": _real("fraction_of"),
    "modf.1": _real("trunc"),
    "frexp.0": _real("mantissa_of"),
    "frexp.1": _real("exponent_of"),
    "ldexp": {"f": "scale_by({0}, {1})"},
    **{name: _real(name) for name in ("fabs", "cbrt", "signbit")},
    **{name: {"f": f"{name}({{0}}, {{1}})"} for name in ("copysign", "hypot", "nextafter")},
    **{x: _analytic(x) for x in ("sqrt", "exp", "log", "sin", "cos", "tan")},
    **{x: _analytic(x) for x in ("sinh", "cosh", "tanh")},
    **{f"arc{x}": _analytic(f"a{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": {"f": "atan2({0}, {1})"},
    "exp2": {**_real("exp2"), "c": f"complex_exp({_scaled('{0}', 'LOG_2')})"},
    "log2": {**_real("log2"), "c": _scaled("complex_log({0})", "1.44269504088896340736")},
    "log10": {**_real("log10"), "c": _scaled("complex_log({0})", "0.434294481903251827651")},
    "expm1": {**_real("expm1"), "c": "complex_expm1({0})"},
    "log1p": {**_real("log1p"), "c": "complex_log1p({0})"},
    "logaddexp": {"f": "log_add_exp({0}, {1})"},
    "logaddexp2": {"f": "log_add_exp2({0}, {1})"},
    **dict.fromkeys(("deg2rad", "radians"), _TO_RADIANS),
    **dict.fromkeys(("rad2deg", "degrees"), _TO_DEGREES),
    **{f"special.{x}": _real(x) for x in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "logit")},
    "special.ndtr": _real("normcdf"),
    "special.ndtri": _real("normcdfinv"),
    "special.expit": {"f": "1 / (1 + exp(-{0}))"},
}
_BY_KIND = {
    (name, kind): text
    for name, row in _TABLE.items()
    for kinds, text in row.items()
    for kind in kinds
}

SEARCHES = {"argmin": "better<false>({0}, {1})", "argmax": "better<true>({0}, {1})"}

_TYPES = {
    "?": "bool",
    "e": "float",
    "f": "float",
    "d": "double",
    "F": "Complex<float>",
    "D": "Complex<double>",
}


def has_code_for(node: Node) -> bool:
    if not isinstance(node, Map):
        return True
    name, first = node.function.name, node.types[0]
    is_in_floats = name == "nextafter" and first == np.float16
    return (name, _kind(first)) in _BY_KIND and not is_in_floats


def apply(name: str, dtype: DType, inputs: Sequence[str]) -> str:
    """`dtype` is that of the first input."""
    return _BY_KIND[name, _kind(dtype)].format(*inputs, T=register_type(dtype))


def register_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"{'u' if dtype.kind == 'u' else ''}int{8 * dtype.itemsize}"
    return _TYPES[dtype.char]


def memory_type(dtype: DType) -> str:
    return {"?": "uint8", "e": "uint16"}.get(dtype.char) or register_type(dtype)


def loaded(element: str, dtype: DType) -> str:
    return f"from_half({element})" if dtype == np.float16 else element


def stored(value: str, dtype: DType) -> str:
    return f"to_half({value})" if dtype == np.float16 else value


def rounded(value: str, dtype: DType) -> str:
    return loaded(stored(value, dtype), dtype)


def converted(value: str, source: DType, target: DType) -> str:
    """As `astype` does. `value` is a name."""
    kind = register_type(target)
    if source == target:
        return value
    if source.kind == "c":
        if target.kind == "b":
            return f"({value}.re != 0 || {value}.im != 0)"
        real, imaginary = (
            converted(f"{value}.{x}", part(source), part(target)) for x in ("re", "im")
        )
        return f"{kind}{{{real}, {imaginary}}}" if target.kind == "c" else real
    if target.kind == "c":
        return f"{kind}{{{converted(value, source, part(target))}, 0}}"
    if source.kind == "f" and target.kind in "iu":
        return f"to_integer<{kind}>({value})"
    return rounded(value if source.char + target.char == "de" else f"{kind}({value})", target)


def part(dtype: DType) -> DType:
    """That of a complex number's real part."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def _kind(dtype: DType) -> str:
    return "i" if dtype.kind == "u" else dtype.kind
