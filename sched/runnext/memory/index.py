"""Finding the footprints that overlap one, without looking at the rest.

A footprint is filed under its range of addresses, then under that range modulo each of its
strides. So tiles are told apart by their rows and then by their columns, and columns, whose
ranges all overlap, by the second step alone. Each range goes in a grid of cells of about its size.
"""

from collections.abc import Iterable

from runnext.memory.footprint import Footprint


class Index:
    __slots__ = ("_footprints", "_grids")

    def __init__(self) -> None:
        self._footprints: list[Footprint] = []
        # By modulus and log2 of the cell size, then by the cell in which a range starts.
        self._grids: dict[tuple[int, int], dict[int, Index]] = {}

    def add(self, footprint: Footprint) -> None:
        node = self
        for modulus in (0, *[stride for stride, _ in footprint.axes]):
            start, length = footprint.projection(modulus)
            if not modulus or length < modulus:
                shift = (length - 1).bit_length()
                cells = node._grids.setdefault((modulus, shift), {})
                node = cells.get(start >> shift) or cells.setdefault(start >> shift, Index())
        node._footprints.append(footprint)

    def overlapping(self, footprint: Footprint) -> list[Footprint]:
        found: list[Footprint] = []
        nodes = [self]
        for node in nodes:
            if node._footprints:
                found += filter(footprint.overlaps, node._footprints)
            for (modulus, shift), cells in node._grids.items():
                nodes += _near(cells, shift, modulus, *footprint.projection(modulus))
        return found


def _near(
    cells: dict[int, Index], shift: int, modulus: int, start: int, length: int
) -> Iterable[Index]:
    """The cells in which a range that meets this one could start."""
    low, high = start - (1 << shift) + 1, start + length - 1
    spans = [(low >> shift, high >> shift)]
    if modulus:
        if high - low >= modulus:
            return cells.values()
        if low < 0 or high >= modulus:  # it wraps round
            spans = [(0, high % modulus >> shift), (low % modulus >> shift, modulus >> shift)]
    if ((high - low) >> shift) >= len(cells):
        return [cell for at, cell in cells.items() if any(a <= at <= b for a, b in spans)]
    numbers = dict.fromkeys([at for first, last in spans for at in range(first, last + 1)])
    return [cells[at] for at in numbers if at in cells]
