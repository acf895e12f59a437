"""Op definitions, a module for each family. They know nothing of tensors or dispatch."""

from runnext.ops.copies import ASSIGN, ASTYPE, COPY, ELEMENT
from runnext.ops.op import ELEMENTWISE, REDUCTION, Op
from runnext.ops.reductions import REDUCTIONS
from runnext.ops.ufuncs import OPERATORS, ufunc_op

__all__ = [
    "ASSIGN",
    "ASTYPE",
    "COPY",
    "ELEMENT",
    "ELEMENTWISE",
    "OPERATORS",
    "REDUCTION",
    "REDUCTIONS",
    "Op",
    "ufunc_op",
]
