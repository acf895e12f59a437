"""The geometry of a window that slides over an image, one axis at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from runnext.nn.operands import Pair, as_pair, int_pair


class Slide(NamedTuple):
    """A window's path along one axis. A *tap* is one of the window's cells.

    Output `o` reads the cells `o * stride + tap * dilation - before` that lie inside the image.
    """

    taps: int
    stride: int
    dilation: int
    before: int  # negative if it starts inside the image
    outputs: int

    @property
    def span(self) -> int:
        """From the first cell that is read to the last, padding included."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def part(self, outputs: slice) -> "Slide":
        before = self.before - outputs.start * self.stride
        return Slide(self.taps, self.stride, self.dilation, before, outputs.stop - outputs.start)

    def reads(self, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that ever meets the image, the outputs for which it does, and their cells."""
        for tap in range(self.taps):
            offset = tap * self.dilation - self.before
            first = max(0, -(offset // self.stride))
            last = min(self.outputs - 1, (size - 1 - offset) // self.stride)
            if first <= last:
                cells = first * self.stride + offset, last * self.stride + offset + 1
                yield tap, slice(first, last + 1), slice(*cells, self.stride)


Window: TypeAlias = tuple[Slide, Slide]  # down the height, and across the width


def window_over(
    op_name: str, image: Pair, taps: Pair, stride: Any, dilation: Any, padding: Any
) -> Window:
    strides, dilations = int_pair("stride", stride), int_pair("dilation", dilation)
    slides = []
    for axis, name in enumerate(("height", "width")):
        size, step = image[axis], strides[axis]
        reach = (taps[axis] - 1) * dilations[axis] + 1
        before, after = _margins(padding, axis, size, reach, step)
        if size + before + after < reach:
            raise ValueError(
                f"{op_name}: the window's {name} is {reach}, but the image's is {size}, "
                f"or {size + before + after} with its padding"
            )
        outputs = (size + before + after - reach) // step + 1
        slides.append(Slide(taps[axis], step, dilations[axis], before, outputs))
    return slides[0], slides[1]


def _margins(padding: Any, axis: int, size: int, reach: int, stride: int) -> Pair:
    """The cells of padding before and after the image along this axis."""
    if not isinstance(padding, str):
        return int_pair("padding", as_pair("padding", padding)[axis], least=0)
    if padding.strip().upper() == "VALID":
        return 0, 0
    if padding.strip().upper() != "SAME":
        raise ValueError(f"padding must be 'SAME', 'VALID' or numbers of cells, not {padding!r}")
    total = max(0, (-(-size // stride) - 1) * stride + reach - size)
    return total // 2, total - total // 2
