"""Writes the tables of docs/device-ops.md, by asking placement about a call of every op.

python tests/device_ops_page.py
"""

import operator
import textwrap
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.special

import runnext
from runnext import nn, ops
from runnext.tensor.devices import placement
from runnext.tensor.handlers.table import FUNCTIONS

PAGE = Path(__file__).parent.parent / "docs/device-ops.md"
BEGIN = "<!-- Written by `python tests/device_ops_page.py`, from here to the end. -->\n"

FUSED, CUPY, CPU = "Fused", "Through CuPy", "On the CPU"
KINDS = {
    "bool": "?",
    "signed integers": "bhiq",
    "unsigned integers": "BHIQ",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex": "FD",
}
_MASK = np.eye(2, dtype=bool)


def _image(x):
    return x.reshape(1, 2, 2, 1)


# The arguments of the functions that take more than one square matrix.
_ARGUMENTS = {
    **dict.fromkeys(("dot", "outer", "tensordot", "linalg.solve"), lambda x: (x, x)),
    **dict.fromkeys(("concatenate", "stack", "hstack", "vstack"), lambda x: ([x, x],)),
    **dict.fromkeys(("roll", "pad", "full_like", "expand_dims"), lambda x: (x, 1)),
    **dict.fromkeys(("swapaxes", "moveaxis"), lambda x: (x, 0, 1)),
    **dict.fromkeys(("reshape", "broadcast_to"), lambda x: (x, (2, 2))),
    **dict.fromkeys(("nn.max_pool", "nn.avg_pool"), lambda x: (_image(x), 2)),
    **dict.fromkeys(("percentile", "quantile"), lambda x: (x, 0.5, 0)),
    "astype": lambda x: (x, x.dtype),
    "clip": lambda x: (x, x, x),
    "einsum": lambda x: ("ij,jk", x, x),
    "take": lambda x: (x, [0]),
    "where": lambda x: (_MASK, x, x),
    "nn.conv2d": lambda x: (_image(x), x.reshape(2, 2, 1, 1)),
    "nn.dequantize": lambda x: (x, 1.0),
    "nn.depth_to_space": lambda x: (x.reshape(1, 1, 1, 4), 2),
    "nn.resize_bilinear": lambda x: (_image(x), 3),
    "nn.space_to_depth": lambda x: (_image(x), 2),
}
# What is no function, and the forms of one that go another way than its plainest call.
_FORMS = {
    "t[i, j]": lambda x: x[0, 0],
    "t[i:j] = u": lambda x: operator.setitem(x, slice(1), x[1]),
    "t[positions]": lambda x: x[[0]],
    "t[positions] = u": lambda x: operator.setitem(x, [0], x[1]),
    "t[mask]": lambda x: x[_MASK],
    "t[mask] = u": lambda x: operator.setitem(x, _MASK, x[1]),
    "t ** 2": lambda x: x**2,
    "t.sort()": lambda x: x.sort(),
    "add.accumulate": np.add.accumulate,
    "concatenate(dtype=)": lambda x: np.concatenate([x, x], dtype=x.dtype),
    "matmul(dtype=)": lambda x: np.matmul(x, x, dtype=x.dtype),
    'pad(reflect_type="odd")': lambda x: np.pad(x, 1, "reflect", reflect_type="odd"),
    "where(condition)": np.where,
}


class _Answered(BaseException):
    """Ends a call once its route is known, so that few ops run."""


def _ask(can_run, device, bound, meta):
    meta.results(bound)  # raises for a dtype that the op refuses
    if not can_run(device, bound, meta):
        raise _Answered(CPU)
    if not meta.has_lowering:
        raise _Answered(CUPY)
    return True  # a call of several ops may yet come to one that is not fused


def _route(ex, call, dtype):
    """None for a view, and for a dtype that the op refuses."""
    tensor = ex.tensor(np.eye(2, dtype=dtype), device="sim:0")
    before, asked = ex.stats().cpu_fallbacks, mock.Mock(wraps=partial(_ask, placement.can_run))
    try:
        with mock.patch.object(placement, "can_run", asked):
            call(tensor)
    except _Answered as answer:
        return answer.args[0]
    except TypeError:
        if dtype == "d" and not _takes_no_floats(call):
            raise
        return None
    if ex.stats().cpu_fallbacks != before:
        return CPU
    return FUSED if asked.called else None


def _takes_no_floats(call):
    """Tells a refusal from a sample call that is wrong."""
    try:
        call(np.eye(2))
    except TypeError as error:
        return "argument" not in str(error)
    return False


def _ufuncs(module):
    found = vars(module).items()
    return {name: x for name, x in found if isinstance(x, np.ufunc) and not name.startswith("_")}


def _on_copies(ufunc):
    return lambda x: ufunc(*[x] * ufunc.nin)


def _calls():
    functions = {f"{x.__module__}.{x.__name__}".removeprefix("numpy."): x for x in FUNCTIONS}
    functions |= {f"nn.{name}": getattr(nn, name) for name in nn.__all__}
    ufuncs = {x.__name__: x for x in _ufuncs(np).values() if ops.ufunc_op(x)}
    return {
        **{name: _on_copies(ufunc) for name, ufunc in ufuncs.items()},
        **{
            name: lambda x, fn=fn, name=name: fn(*_ARGUMENTS.get(name, lambda x: (x,))(x))
            for name, fn in functions.items()
        },
        **_FORMS,
    }


def _calls_to_list_if_on_a_gpu():
    """There are too many of the others."""
    binary = {x for x in _ufuncs(np).values() if (x.nin, x.nout, x.signature) == (2, 1, None)}
    return {
        **{f"{x.__name__}.reduce": x.reduce for x in binary},
        **{f"scipy.special.{name}": _on_copies(x) for name, x in _ufuncs(scipy.special).items()},
    }


def survey():
    """The names of the ops by route, and then by the kinds of dtype that go to the CPU instead."""
    table = {route: defaultdict(list) for route in (FUSED, CUPY, CPU)}
    usual, further = _calls(), _calls_to_list_if_on_a_gpu()
    with (
        runnext.Executor(1, devices=[runnext.SimulatedDevice(latency=0)]) as ex,
        warnings.catch_warnings(action="ignore"),
    ):
        for name, call in sorted({**usual, **further}.items()):
            routes = {code: _route(ex, call, code) for code in "".join(KINDS.values())}
            route = next((x for x in (CUPY, FUSED, CPU) if x in routes.values()), None)
            if route == CPU and name in usual:
                table[CPU][()].append(name)
            elif route in (CUPY, FUSED):
                table[route][_described({x for x in routes if routes[x] == CPU})].append(name)
    return table


def _described(codes):
    words = []
    for kind, members in KINDS.items():
        chosen = [np.dtype(code).name for code in members if code in codes]
        words += [kind] if len(chosen) == len(members) else chosen
    return tuple(words)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _section(route, groups):
    names = _listed(groups.pop((), []))
    lines = [f"### {route}", "", textwrap.fill(names, 120, break_on_hyphens=False), ""]
    if groups:
        lines += ["| Also | But on the CPU for |", "|---|---|"]
        lines += [f"| {_listed(x)} | {', '.join(kinds)} |" for kinds, x in groups.items()]
        lines.append("")
    return "\n".join(lines)


def up_to_date(text):
    """The page, with its tables made anew."""
    sections = [_section(route, groups) for route, groups in survey().items()]
    return "\n".join([text.partition(BEGIN)[0] + BEGIN, *sections])


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text("utf-8")), "utf-8")
