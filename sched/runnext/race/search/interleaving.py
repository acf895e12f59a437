"""A schedule as source lines, with a column for each task or thread if they fit."""

import linecache
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType

from runnext.core.lowlevel import printable
from runnext.race.actors import Actor, Step
from runnext.race.search.conflicts import conflicts

_MAX_ROWS = 24
_WIDTH = 120
_INDENT = 4


def source_of(line: tuple[CodeType, int], *, with_file: bool = True) -> str:
    code, number = line
    text = linecache.getline(code.co_filename, number).strip()
    file = f"{os.path.basename(code.co_filename)}:"
    return printable(f"{file * with_file}{number}  {text}".rstrip())


def side_by_side(trace: Sequence[Step], deciding: Collection[int]) -> list[str]:
    """Of the lines that touch something shared. `deciding` has places in the trace to mark."""
    shown = {*deciding, *_sharing(trace)}
    rows: list[tuple[Step, bool]] = []
    for place, step in enumerate(trace):
        is_marked = place in deciding
        if step.line is None or place not in shown:
            continue
        if rows and (rows[-1][0].actor, rows[-1][0].line) == (step.actor, step.line):
            is_marked |= rows.pop()[1]
        rows.append((step, is_marked))
    kept = _around_marks(rows)
    actors = list(dict.fromkeys(rows[place][0].actor for place in kept))
    if len(actors) < 2:
        return []
    files = {line[0].co_filename for place in kept if (line := rows[place][0].line)}
    titles = {actor: re.sub(r"[\w.]+<locals>\.", "", actor.title) for actor in actors}

    def rows_after(prefixes: Mapping[Actor, str]) -> Iterator[str]:
        for before, place in zip([-1, *kept], kept, strict=False):
            step, is_marked = rows[place]
            assert step.line is not None
            if place != before + 1:
                yield "    ..."
            margin = ("  >" if is_marked else "").ljust(_INDENT)
            yield margin + prefixes[step.actor] + source_of(step.line, with_file=len(files) > 1)

    width, longest = _WIDTH // len(actors), max(map(len, titles.values())) + 2
    heading = " " * _INDENT + "".join(title.ljust(width) for title in titles.values())
    lines = [heading, *rows_after({actor: " " * width * at for at, actor in enumerate(actors)})]
    if longest > width or any(len(line.rstrip()) > _INDENT + _WIDTH for line in lines):
        # The code is never cut short. Each row then begins with the name of its task or thread.
        lines = [*rows_after({actor: title.ljust(longest) for actor, title in titles.items()})]
    where = f" of {printable(os.path.basename(*files))}" if len(files) == 1 else ""
    return [f"The lines{where} that share objects, as they ran:", *map(str.rstrip, lines)]


def _sharing(trace: Sequence[Step]) -> list[int]:
    """Conflicts pair only the latest touches, but an earlier read may be the stale one."""
    contested = set()
    for first, second, _ in conflicts(trace):
        pair = trace[first], trace[second]
        common = {x[:2] for x in pair[0].touches} & {x[:2] for x in pair[1].touches}
        contested |= {(step.actor, target) for step in pair for target in common}
    return [
        place
        for place, step in enumerate(trace)
        if any((step.actor, touch[:2]) in contested for touch in step.touches)
    ]


def _around_marks(rows: list[tuple[Step, bool]]) -> list[int]:
    marks = [place for place, (_, is_marked) in enumerate(rows) if is_marked] or [len(rows)]
    nearest = sorted(range(len(rows)), key=lambda place: min(abs(place - x) for x in marks))
    return sorted(nearest[:_MAX_ROWS])
