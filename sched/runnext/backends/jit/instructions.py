"""LLVM instructions as text, on vectors of one length.

Whatever can raise a floating-point flag is a constrained intrinsic. LLVM may not drop, fold, fuse
or mask those, and only those have comparisons that are quiet about NaN.
"""

import struct
from typing import NamedTuple

from runnext.graph.ir import DType

_ROUNDED = frozenset(
    {"fadd", "fsub", "fmul", "fdiv", "sqrt", "nearbyint", "fptrunc", "sitofp", "uitofp"}
)
_SUFFIXES = {"float": "f32", "double": "f64"}


class Value(NamedTuple):
    name: str
    element: str  # LLVM's type of one lane


def element_of(dtype: DType) -> str:
    """LLVM's type for an element in memory."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


class BasicBlock:
    """Instructions with no branch, on vectors of `lanes` elements, or on scalars if that is 1."""

    def __init__(self, label: str, lanes: int, declarations: dict[str, str]) -> None:
        self.label = label
        self.lanes = lanes
        self.lines: list[str] = []
        self._declarations = declarations  # the module's, by name

    def type(self, element: str) -> str:
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    def typed(self, x: Value) -> str:
        return f"{self.type(x.element)} {x.name}"

    def emit(self, element: str, instruction: str) -> Value:
        name = f"%{self.label}.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(name, element)

    def constant(self, element: str, number: float) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if element in _SUFFIXES else str(int(number))
        if self.lanes > 1:
            text = f"<{', '.join([f'{element} {text}'] * self.lanes)}>"
        return Value(text, element)

    def broadcast(self, scalar: Value) -> Value:
        name, element = scalar
        vector = self.type(element)
        first = self.emit(element, f"insertelement {vector} undef, {element} {name}, i32 0")
        lanes = f"{self.type('i32')} zeroinitializer"
        return self.emit(element, f"shufflevector {self.typed(first)}, {vector} undef, {lanes}")

    def load(self, dtype: DType, array: str, index: str) -> Value:
        element = element_of(dtype)
        address = self._address(element, array, index)
        return self.emit(element, f"load {self.type(element)}, ptr {address}, align 1")

    def store(self, x: Value, array: str, index: str) -> None:
        address = self._address(x.element, array, index)
        self.lines.append(f"store {self.typed(x)}, ptr {address}, align 1")

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.emit(a.element, f"{opcode} {self.typed(a)}, {b.name}")

    def cast(self, opcode: str, x: Value, element: str) -> Value:
        return self.emit(element, f"{opcode} {self.typed(x)} to {self.type(element)}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.element, f"select {', '.join(map(self.typed, (condition, a, b)))}")

    def icmp(self, predicate: str, a: Value, b: Value) -> Value:
        return self.emit("i1", f"icmp {predicate} {self.typed(a)}, {b.name}")

    def fcmp(self, predicate: str, a: Value, b: Value) -> Value:
        return self._constrained("fcmp", "i1", [a.element], (a, b), predicate)

    def arithmetic(self, name: str, *inputs: Value) -> Value:
        return self._constrained(name, inputs[0].element, [inputs[0].element], inputs)

    def float_cast(self, name: str, x: Value, element: str) -> Value:
        return self._constrained(name, element, [element, x.element], (x,))

    def _address(self, element: str, array: str, index: str) -> str:
        return self.emit("ptr", f"getelementptr {element}, ptr {array}, i64 {index}").name

    def _constrained(
        self, name: str, result: str, overloads: list[str], inputs: tuple[Value, ...], *notes: str
    ) -> Value:
        notes += ("round.tonearest",) * (name in _ROUNDED) + ("fpexcept.strict",)
        vector = "" if self.lanes == 1 else f"v{self.lanes}"
        suffix = ".".join(vector + _SUFFIXES.get(x, x) for x in overloads)
        callee = f"{self.type(result)} @llvm.experimental.constrained.{name}.{suffix}"
        if callee not in self._declarations:
            parameters = [self.type(x.element) for x in inputs] + ["metadata"] * len(notes)
            self._declarations[callee] = f"declare {callee}({', '.join(parameters)})"
        arguments = [*map(self.typed, inputs), *[f'metadata !"{x}"' for x in notes]]
        return self.emit(result, f"call {callee}({', '.join(arguments)}) strictfp")
