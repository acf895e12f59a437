"""A region as its function calls it, with its caches of guards and of plans.

There is a variant, with its own guards, for each set of operand types. Each variant has a plan for
each key, which consists of the arrays' form (their dtypes, layouts and overlaps) and of the scalars
that shape the program.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from math import prod
from typing import Any

import numpy as np

from runnext.backends.native import kernels
from runnext.regions.codegen import indented
from runnext.regions.guards import Guards
from runnext.regions.options import ParallelOptions
from runnext.regions.plans import SMALL, LastTry, RegionPlan, declined, make_plan
from runnext.regions.specializing import LexicalScope, Specializer
from runnext.regions.statements import DEVICE_CACHE, Statement
from runnext.regions.steps import STORED, Known, SliceOf, leaves

TRIES = 16  # in a loop, after which a region that has fused nothing is passed over in that call
MAX_VARIANTS = 32  # each for other types
_MAX_PLANS = 64  # of one variant
_FREE_PLANS = 4
_ELEMENTS_TO_PLAN = 1 << 21  # that a further form must have seen, since a plan takes about as long
_UNPLANNED = declined("its shapes keep changing")


def _raising() -> Context:
    np.seterr(all="raise")
    return copy_context()


# Guards compute on scalars in this context. A warning would come twice, and from the wrong line.
RAISING = Context().run(_raising)


class Region:
    """`run` takes the region's roots, and returns the values of the statements that it has done.

    The last statement's value comes first. An empty result means that it has done nothing, and None
    that the regions of its later statements are not worth a try either.

    Any thread may specialize or plan it. If two do so at once, the work of one is lost.
    """

    # The rewritten code finds these here, since the user's globals may shadow any name.
    STORED = STORED
    Unbound = NameError

    def __init__(
        self, run: Sequence[Statement], scope: LexicalScope, options: ParallelOptions
    ) -> None:
        self.statements = run
        self.run: Callable[..., Any] = self._specialize
        self.last: LastTry | None = None
        self.scope, self.options = scope, options
        self.tries = TRIES  # that the next call has. Only a hint, so threads may race to set it.
        self._variants = 0

    def give_up(self) -> int:
        """Later calls look once, so that a short loop over small arrays loses next to nothing."""
        self.tries = 1
        return 0

    def _specialize(self, *roots: Any) -> Any:
        if self._variants == MAX_VARIANTS:
            self.last = LastTry(0, {}, 0, "its operands keep changing type")
            return ()
        self._variants += 1
        try:
            found = RAISING.copy().run(Specializer, self.statements, self.scope, roots)
        except Exception:  # which Python will raise in its place
            return ()
        self.run = run = _Variant(self, found).write(found, self.run)
        return run(*roots)


class _Variant:
    def __init__(self, region: Region, found: Specializer) -> None:
        self._region = region
        self._traced, self._reason, self._writes = found.traced, found.reason, found.may_write
        self._may_grow = any(_may_grow(x) for statement in found.traced for x in statement.steps)
        self._plans: dict[Any, RegionPlan] = {}
        self._made = 0
        self._seen: dict[Any, int] = {}  # elements, by the keys that have no plan
        self._names: list[str] = []
        self._sized: list[str] = []  # the arrays among those
        # With nothing left over, no later statement's region is worth a try either.
        self._nothing = None if len(found.traced) == len(region.statements) else ()

    def write(self, found: Specializer, other: Callable[..., Any]) -> Callable[..., Any]:
        """`other` is for calls that fail the guards."""
        guards = found.guards
        steps = [step for statement in self._traced for step in statement.steps]
        arrays: dict[str, None] = {}
        keys: dict[str, None] = {}
        names: dict[str, None] = {}
        for step in steps:
            bound = [*step.scalars]
            for x in step.known:
                if not x.is_literal:
                    names[x.name] = None
                    if type(x.value) is np.ndarray:
                        arrays[x.name] = None
                    elif x in bound:
                        bound.remove(x)
                    else:  # floats go by `repr`, as 0.0 equals -0.0 and a NaN equals nothing
                        is_exact = not isinstance(x.value, float | complex | np.inexact)
                        keys[x.name if is_exact else f"repr({x.name})"] = None
        for x in leaves(tuple(statement.value for statement in self._traced)):
            if type(x) is Known and not x.is_literal:
                names[x.name] = None
        if self._region.options.device is not None:
            names[DEVICE_CACHE] = None
        self._names, self._sized = [*names], [*arrays]
        guards.forget_values()

        return self._define(guards, keys, other)

    def _define(
        self, guards: Guards, keys: Iterable[str], other: Callable[..., Any]
    ) -> Callable[..., Any]:
        options, arrays = self._region.options, ", ".join(self._sized)
        roots = ", ".join(x.name for x in guards.roots)
        given = "".join(f"{x}, " for x in self._names)
        fewest = 0.0 if self._may_grow else float(options.min_size)
        form = f"form_of({fewest}, {self._writes}, {arrays})" if arrays else "None"
        lines = guards.lines
        if guards.has_numpy_scalars:
            found = guards.define(
                [roots], ["while True:", *indented([*lines, f"return ({given})"])]
            )
            call = f"{guards.constant(RAISING.copy)}().run({guards.constant(found)}, {roots})"
            lines = [f"if (found := {call}) is None: break", f"({given}) = found"]
        guards.names.update(
            other=other,
            site=self._region,
            options=options,
            form_of=kernels.form_of,
            look_up=self._plans.get,
            miss=self._miss,
            idle=LastTry(0, {}, 0, SMALL if arrays else "" if self._traced else self._reason),
        )
        # An error in the guards is Python's to raise, when it comes to that statement.
        return guards.define(
            [roots],
            [
                "while True:",
                "    try:",
                *indented(indented([*lines, f"form = {form}"])),
                "    except Exception: return ()",
                f"    if form is None: site.last = idle; return {self._nothing}",
                "    options.activity += 1",
                f"    key = {', '.join(['form', *keys])}",
                f"    run, site.last = look_up(key) or miss(key, ({given}))",
                f"    return run({given})",
                f"return other({roots})",
            ],
        )

    def _miss(self, key: Any, values: tuple[Any, ...]) -> RegionPlan:
        options, given = self._region.options, dict(zip(self._names, values, strict=True))
        elements = _most_elements([given[name].shape for name in self._sized], self._may_grow)
        if elements < options.min_size:
            return self._keep(key, declined(SMALL, self._nothing))
        if self._made >= _FREE_PLANS and options.device is None and options.min_size:
            if len(self._seen) > 4 * _MAX_PLANS:
                self._seen.clear()
            self._seen[key] = seen = self._seen.get(key, 0) + elements
            if seen < _ELEMENTS_TO_PLAN:
                return _UNPLANNED
        self._made += 1
        plan = make_plan(self._traced, given, options, self._region.scope.file, self._writes)
        if not plan.outcome.reason and plan.outcome.statements:
            plan = plan._replace(outcome=plan.outcome._replace(reason=self._reason))
        return self._keep(key, plan)

    def _keep(self, key: Any, plan: RegionPlan) -> RegionPlan:
        for old in [*self._plans][:-_MAX_PLANS]:
            self._plans.pop(old, None)
        self._plans[key] = plan
        return plan


def _may_grow(step: Any) -> bool:
    """Whether its result may be larger than all the arrays, broadcast together."""
    name = step.fn if type(step.fn) is str else getattr(step.fn, "__name__", "")
    if name == "getitem":
        key = step.args[1] if type(step.args[1]) is tuple else step.args[1:]
        return any(type(x) is not SliceOf and getattr(x, "value", 0) is None for x in key)
    return name in ("outer", "pad", "broadcast_to", "reshape", "expand_dims", "matmul")


def _most_elements(shapes: list[tuple[int, ...]], may_grow: bool) -> int:
    rank = max(map(len, shapes))
    joined = prod(map(max, zip(*[(1,) * (rank - len(x)) + x for x in shapes], strict=True)))
    return joined * joined if may_grow else joined
