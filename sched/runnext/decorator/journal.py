"""What one call fused, folded and waited for, line by line."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import inf

from runnext.core.text import line_text, printable
from runnext.decorator.worth import Worth
from runnext.tensor.sites import Site, user_frame

FUSED = "fused"
LAUNCHED = "launched"
FOLDED = "folded"
DIRECT = "left to NumPy"


class Spot:
    """One instruction of the user's code."""

    __slots__ = ("call", "ops", "site", "waits")

    def __init__(self, site: Site) -> None:
        self.site = site
        self.call = site.stand_in()
        self.ops: Counter[tuple[str, str]] = Counter()  # by what was done, and the op's name
        self.waits: Counter[str] = Counter()  # by the reason


class Journal:
    """The calling thread writes it. What other threads add may be miscounted."""

    def __init__(self) -> None:
        self._spots: dict[tuple[int, int], Spot] = {}
        self.tensors = 0
        self.passes = 0
        # Of the ops that were fused or launched: the large ones in all, and how many were small.
        self.numpy_seconds = 0.0
        self.least_moving = inf
        self.small_ops = 0
        self.waited_on_return = False

    def here(self) -> Spot:
        frame = user_frame(1)
        key = id(frame.f_code), frame.f_lasti  # the spot keeps the code alive
        return self._spots.get(key) or self._spots.setdefault(key, Spot(Site(frame)))

    def weigh(self, worth: Worth | None) -> None:
        if worth is None:
            self.small_ops += 1
        else:
            self.numpy_seconds += worth.in_all
            self.least_moving = min(self.least_moving, worth.moving)

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for spot in {**self._spots}.values():
            for (action, _), count in {**spot.ops}.items():
                totals[action] += count
        return totals

    def describe(self) -> list[str]:
        totals = self.totals()
        first = f"{totals[FUSED]:,} fused in {self.passes:,} pass{'es' * (self.passes != 1)}"
        if totals[LAUNCHED]:
            first = f"{totals[LAUNCHED]:,} launched"
        lines = [f"{first}, {totals[FOLDED]:,} folded, {totals[DIRECT]:,} left to NumPy"]
        by_place: defaultdict[tuple[str, int], list[Spot]] = defaultdict(list)
        for spot in {**self._spots}.values():
            by_place[spot.site.place].append(spot)
        for place, spots in sorted(by_place.items(), key=lambda x: (x[0][0], x[0][1] or 0)):
            if text := "; ".join(_clauses(spots)):
                lines.append(f"  {line_text(*place)}: {text}")
        return [*lines, *["  on return: waited for the rest"] * self.waited_on_return]


def _clauses(spots: list[Spot]) -> Iterable[str]:
    ops = sum((spot.ops for spot in spots), Counter[tuple[str, str]]())
    for action in (FUSED, LAUNCHED, FOLDED, DIRECT):
        if names := {name: count for (done, name), count in ops.items() if done == action}:
            yield (
                f"{action} {_listed(names)}" if action != DIRECT else f"NumPy ran {_listed(names)}"
            )
    if waits := sum((spot.waits for spot in spots), Counter[str]()):
        yield f"waited for {_listed(waits)}"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(
        printable(name) + (f" (x{count:,})" if count > 1 else "") for name, count in counts.items()
    )
