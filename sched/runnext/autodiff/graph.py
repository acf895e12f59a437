"""What a tape remembers: a node for each state of a storage, and the values saved for its rules."""

from typing import Any, NamedTuple, TypeAlias

from runnext.core.lowlevel import line_text
from runnext.memory.footprint import Footprint
from runnext.memory.layout import Layout
from runnext.ops.shapes import Params
from runnext.tensor.impl import TensorImpl
from runnext_devices.device import Device

# A tensor whose layout is not known yet stands for it, and so is kept alive.
Form: TypeAlias = Layout | TensorImpl


class Origin(NamedTuple):
    name: str
    place: tuple[str, int]

    def __str__(self) -> str:
        return f"{self.name!r} at {line_text(*self.place)}"


class Saved(NamedTuple):
    tensor: TensorImpl
    version: int


class Edge(NamedTuple):
    """An operand that depends on a watched tensor."""

    position: int
    node: "Node"
    form: Form
    rule: Any  # a `Rule`, or None if the op has no gradient for this operand


class Node:
    """Made by one op: a new storage, or a write to the `form` of an old one."""

    __slots__ = ("device", "edges", "form", "forms", "nbytes", "origin", "params", "prior", "saved")

    def __init__(self, origin: Origin | str, tensor: TensorImpl) -> None:
        self.origin = origin
        self.form = form_of(tensor)
        self.device: Device = tensor._device
        self.nbytes = tensor._storage.nbytes()  # 0 if the form is all of it, and not known yet
        self.edges: list[Edge] = []
        self.prior: Node | None = None  # what the rest of the storage holds, after a write
        self.params: Params = {}
        self.forms: list[Form | tuple[int, ...]] = []  # of each operand, or its shape
        # By the operand's position, and the result under -1: `Saved`, or a Python or NumPy scalar.
        self.saved: dict[int, Any] = {}

    def inputs(self) -> list["Node"]:
        nodes = [edge.node for edge in self.edges]
        return nodes if self.prior is None else [*nodes, self.prior]

    def release(self) -> None:
        self.edges, self.forms, self.saved, self.prior = [], [], {}, None


class Use(NamedTuple):
    """A tensor as a tape knows it."""

    node: Node
    layout: Layout


def form_of(tensor: TensorImpl) -> Form:
    return tensor._layout_now() or tensor


def footprint_of(layout: Layout) -> Footprint:
    """Within its storage."""
    return Footprint.of(layout.offset, layout.shape, layout.strides, layout.dtype.itemsize)


def layout_of(form: Form) -> Layout:
    return form._final_layout() if isinstance(form, TensorImpl) else form
