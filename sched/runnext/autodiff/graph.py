"""What a tape remembers: a node for each state of a storage, and the values saved for its rules."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from runnext.core.lowlevel import line_text
from runnext.memory.footprint import Footprint
from runnext.memory.layout import Layout
from runnext.ops.shapes import Params
from runnext.tensor.call_site import user_frame
from runnext.tensor.impl import TensorImpl
from runnext_devices.device import Device

# A tensor's layout. Until that is known the tensor stands for it, and so is kept alive.
Form: TypeAlias = Layout | TensorImpl

next_serial = count().__next__


class OpSite(NamedTuple):
    """An op's name, and the user's line that issued it."""

    name: str
    place: tuple[str, int]

    @staticmethod
    def here(name: str) -> "OpSite":
        frame = user_frame(1)
        return OpSite(name, (frame.f_code.co_filename, frame.f_lineno))

    def __str__(self) -> str:
        return f"{self.name!r} at {line_text(*self.place)}"


class Saved(NamedTuple):
    """A tensor that a rule will read, and how often its storage had been written by then."""

    tensor: TensorImpl
    version: int


class Edge(NamedTuple):
    """An operand that depends on a watched tensor."""

    position: int
    node: "Node"
    form: Form
    rule: Any  # a `Rule`, or None if the op has no gradient for this operand
    reason: str = ""  # with no rule, how the message goes on after "has no gradient"


class Node:
    """Made by one op: a new storage, or a write to the `form` of an old one."""

    __slots__ = (
        *("device", "edges", "form", "forms", "nbytes", "origin", "params", "prior", "saved"),
        "serial",
    )

    def __init__(self, origin: OpSite | str, tensor: TensorImpl) -> None:
        self.origin = origin
        self.serial = next_serial()  # a later node has a higher one
        self.form = form_of(tensor)
        self.device: Device = tensor._device
        self.nbytes = tensor._storage.nbytes()  # 0 if the form is all of it, and not known yet
        self.edges: list[Edge] = []
        self.prior: Node | None = None  # what the rest of the storage holds, after a write
        self.params: Params = {}
        self.forms: list[Form | tuple[int, ...]] = []  # of each operand, or its shape
        # A `Saved` or a scalar, by the operand's position. Results are under -1, -2 and so on.
        self.saved: dict[int, Any] = {}

    def inputs(self) -> list["Node"]:
        nodes = [edge.node for edge in self.edges]
        return nodes if self.prior is None else [*nodes, self.prior]

    def release(self) -> None:
        self.edges, self.forms, self.saved, self.prior = [], [], {}, None


class CustomNode(Node):
    """A call of a function under `custom_gradient`. It stands for no storage.

    The node of each output has an edge to it, whose position is the number of that output. So the
    backward pass comes here once, with the gradients of all of them.
    """

    __slots__ = ("backward",)

    # From the gradients of the outputs to those of the operands, both by position.
    backward: Callable[[dict[int, Any]], dict[int, Any]]

    def release(self) -> None:
        super().release()
        del self.backward


class Use(NamedTuple):
    """A tensor as a tape knows it."""

    node: Node
    layout: Layout


def edges_without_rule(inputs: list[Node], reason: str = "") -> list[Edge]:
    """The backward pass raises if it needs one of these."""
    return [Edge(0, node, node.form, None, reason) for node in inputs]


def form_of(tensor: TensorImpl) -> Form:
    return tensor._layout_now() or tensor


def footprint_of(layout: Layout) -> Footprint:
    """Within its storage."""
    return Footprint.of(layout.offset, layout.shape, layout.strides, layout.dtype.itemsize)


def layout_of(form: Form) -> Layout:
    return form._final_layout() if isinstance(form, TensorImpl) else form
