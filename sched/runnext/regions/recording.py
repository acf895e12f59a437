"""From a region's steps to calls on numbered buffers, by way of tensors that have no data."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from runnext import ops
from runnext.core.lowlevel import name_of
from runnext.graph.ir import View
from runnext.memory.layout import Array, Layout, address, extent
from runnext.memory.storage import Storage
from runnext.regions.elision import may_differ_in_place
from runnext.regions.steps import CannotFuse, Known, Pending, build
from runnext.regions.tensor_steps import MASKED_ASSIGN, perform
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.lowering.calls import Byte, Call, Number, number_for
from runnext.tensor.lowering.routes import Route, is_copied_in_order, route_on_host, runs_on_a_gpu
from runnext.tensor.lowering.rules import SUMS
from runnext.tensor.meta import MetaCache
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST

# A sum of fewer floats is NumPy's own. Planning one has to pay for itself in a single run, since
# its rounding must be the same in all.
LARGE_SUM = 1 << 19

_METAS = MetaCache()


class StepInterpreter:
    """Runs steps. `values` has each `Known` by name, with tensors in the place of arrays."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.results: dict[Pending, Any] = {}
        self._values = values

    def value(self, x: Any) -> Any:
        return build(x, self._leaf)

    def run(self, step: Pending) -> None:
        keywords = {name: self.value(x) for name, x in step.keywords.items()}
        fixed = {
            at
            for at, x in enumerate(step.args)
            if type(x) is Known and (x.is_literal or x not in step.scalars)
        }
        self.results[step] = perform(step.fn, self.value(step.args), keywords, fixed)

    def _leaf(self, x: Known | Pending) -> Any:
        if isinstance(x, Pending):
            return self.results[x]
        return x.value if x.is_literal else self._values[x.name]


class RegionRecording:
    """It stands in for a dispatcher, and notes each op as a call instead of running it.

    Its first buffers are the region's arrays. If it may write, arrays that overlap share one.
    """

    recorder = None
    has_small_op_path = False

    def __init__(self, values: Mapping[str, Any], *, may_write: bool, on_host: bool) -> None:
        self.calls: list[Call] = []
        self.lines: list[int] = []  # of each call
        self.scalars: list[Any] = []  # by slot: a `Known`, or a number
        self.sizes: list[int] = []  # of each buffer
        self.made: dict[int, Any] = {}  # the tensor that is the whole of each new buffer
        self.elements: list[int] = []  # of each call's loop
        self._on_host = on_host
        self._numbers: dict[Storage, int] = {}
        self._step: Any = None
        self._unbound: list[Known] = []
        arrays = {name: x for name, x in values.items() if type(x) is np.ndarray}
        groups = _overlapping(arrays) if may_write else [[name] for name in arrays]
        self.first_arrays = [group[0] for group in groups]  # a buffer starts at its first element
        self._mapped = {at for at, x in enumerate(groups) if any(_is_foreign(arrays[y]) for y in x)}
        self._unaligned: set[Storage] = set()
        tensors = {**values}
        for group in groups:
            storage, start = self._add_buffer(0), address(arrays[group[0]])
            for name in group:
                x = arrays[name]
                offset = address(x) - start
                is_writeable = not x.data.readonly  # the flag warns after `broadcast_arrays`
                layout = Layout(x.shape, x.dtype, x.strides, is_writeable, offset=offset)
                tensors[name] = self._tensor(storage, layout)
                if not x.flags.aligned or offset % x.dtype.alignment:
                    self._unaligned.add(storage)
        self.interpreter = StepInterpreter(tensors)

    def number_of(self, tensor: Any) -> int:
        return self._numbers[tensor._storage]

    def record(self, step: Pending) -> None:
        self._step, self._unbound = step, [*step.scalars]
        try:
            self.interpreter.run(step)
        except CannotFuse:
            raise
        except Exception as error:  # Python will raise it in its place
            raise CannotFuse(f"NumPy raises {type(error).__name__}") from None
        if any(step.temporaries) and self._on_host:
            args, result = self.interpreter.value(step.args), self.interpreter.results[step]
            if may_differ_in_place(step, args, result, self._is_new):
                raise CannotFuse("NumPy may work in place in a temporary, with other bits or order")
        if not all(x.is_literal for x in self._unbound):
            raise CannotFuse(f"a scalar operand of {name_of(step.fn)} cannot be bound")

    def dispatch(self, bound: BoundOp) -> Any:
        op, tensors = bound.op, [x for x in bound.operands if type(x) is Tensor]
        self._check_operands(bound, tensors)
        meta = _METAS.look_up(bound)
        layouts: Any = meta.results(bound)
        if (route := meta.route) is None:
            route = meta.route = route_on_host(bound, layouts, meta.seconds)
        elements = max(prod(x.shape) for x in (*tensors, *layouts))
        is_sum = op.name in SUMS and (layouts or tensors)[-1].dtype.kind in "fc"
        if not self._on_host:
            is_safe = route is Route.FUSED or is_sum or op.profile == "product"
            if not is_safe or op is MASKED_ASSIGN:
                raise CannotFuse(f"{op.name} could fail on these operands")
            # The CPU would stand in for it at some later time, and might warn then.
            if meta.has_lowering and not runs_on_a_gpu(bound, layouts):
                raise CannotFuse(f"{op.name} has no kernel on a device for these operands")
        elif is_sum and (elements < LARGE_SUM or bound.outs):
            raise CannotFuse(f"NumPy itself adds up fewer than {LARGE_SUM:,} floats")
        elif route is not Route.FUSED:
            raise CannotFuse(f"{op.name} has no kernel for these operands, or could fail on them")
        if bound.outs and is_copied_in_order(bound):
            raise CannotFuse("its result depends on how its arrays overlap")
        if all(x.scalar for x in layouts) and all(x._final_layout().scalar for x in tensors):
            raise CannotFuse("it works on a scalar that the statements before it compute")
        results = [self._tensor(self._add_buffer(x.nbytes), x) for x in layouts]
        self.made.update((self.number_of(x), x) for x in results)
        for out in bound.outs:
            out._storage.history.version += 1
        inputs = tuple(self._operand(op, x) for x in bound.inputs)
        outputs = tuple(self._operand(op, x) for x in bound.outs or results)
        self.calls.append(Call(op, inputs, tuple(bound.params.items()), outputs, bool(bound.outs)))
        self.lines.append(self._step.line)
        self.elements.append(elements)
        returned = bound.outs or results
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _is_new(self, tensor: Any) -> bool:
        return self.made.get(self.number_of(tensor)) is tensor

    def _check_operands(self, bound: BoundOp, tensors: Sequence[Any]) -> None:
        if any(isinstance(x, np.ndarray) for x in bound.operands):
            raise CannotFuse("an operand is a sequence")
        if any(x._storage in self._unaligned for x in tensors):
            raise CannotFuse("an array is unaligned")
        targets = [x.dtype for x in bound.outs] + [bound.params.get("dtype") or complex]
        kinds = {np.dtype(getattr(x, "dtype", type(x))).kind for x in bound.inputs}
        is_cast = bound.op.ufunc is None or bound.params.keys() & {"casting", "dtype"}
        if "c" in kinds and is_cast and any(np.dtype(x).kind != "c" for x in targets):
            raise CannotFuse("it drops an imaginary part")  # of which even the dummies would warn
        for out in bound.outs:
            number = self.number_of(out)
            if number in self._mapped and len(self._mapped) > 1:
                raise CannotFuse("it writes to memory that may be mapped twice")

    def _operand(self, op: ops.Op, x: Any) -> Any:
        if type(x) is Tensor:
            return View(self.number_of(x), x._final_layout())
        is_bound = bool(self._unbound) and self.interpreter.value(self._unbound[0]) is x
        self.scalars.append(given := self._unbound.pop(0) if is_bound else x)
        number = number_for(op, x)
        return Number(int) if number.kind is Byte and is_bound and not given.is_literal else number

    def _add_buffer(self, size: int) -> Storage:
        storage = Storage(HOST, None, None)
        self._numbers[storage] = len(self.sizes)
        self.sizes.append(size)
        return storage

    def _tensor(self, storage: Storage, layout: Layout) -> Any:
        return Tensor(self, storage, HOST, layout)  # type: ignore[arg-type]


def _overlapping(arrays: Mapping[str, Array]) -> list[list[str]]:
    """Group them by their ranges of addresses, as `kernels.form_of` does for a plan's key."""
    spans = []
    for name, x in arrays.items():
        spans.append((*extent(Layout(x.shape, x.dtype, x.strides, offset=address(x))), name))
    groups: list[list[str]] = []
    end = 0
    for low, high, name in sorted(spans):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(name)
        end = max(end, high)
    return groups


def _is_foreign(array: Any) -> bool:
    """Whether NumPy does not own its memory. A plan's key, from `kernels.form_of`, says so too.

    Two maps of one file share memory, though not addresses.
    """
    while type(array) is np.ndarray:
        array = array.base
    return array is not None
