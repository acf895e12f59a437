"""The sentence encoder on ONNX Runtime, in the operators that it has fused kernels for."""

from collections.abc import Callable
from importlib import import_module
from math import sqrt
from typing import Any

import numpy as np

from runnext_stress.bench.networks.encoder import HEADS, LAYERS

_OPSET, _IR_VERSION = 20, 9


class _Model:
    def __init__(self, weights: dict[str, Any]) -> None:
        self._onnx = import_module("onnx")
        self._weights = weights
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def serialized(self, shape: tuple[int, int]) -> bytes:
        """For tokens and a mask of that shape."""
        helper, types = self._onnx.helper, self._onnx.TensorProto
        inputs = [
            helper.make_tensor_value_info("tokens", types.INT64, shape),
            helper.make_tensor_value_info("mask", types.FLOAT, shape),
        ]
        output = helper.make_tensor_value_info(self._encode(shape[1]), types.FLOAT, None)
        graph = helper.make_graph(self._nodes, "encoder", inputs, [output], self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def _encode(self, length: int) -> str:
        add = self._add
        words, kinds, places = (
            self._weights[f"embeddings.{x}_embeddings.weight"]
            for x in ("word", "token_type", "position")
        )
        penalty = add("Mul", add("Sub", "mask", np.float32(1)), np.float32(1e9))
        penalty = add("Unsqueeze", penalty, [1, 2])
        x = add("Add", add("Gather", words, "tokens"), kinds[0] + places[:length])
        x = self._norm("embeddings", x)
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            mixed = self._attend(f"{layer}.attention.self", x, penalty, words.shape[1] // HEADS)
            x = add("Add", x, self._linear(f"{layer}.attention.output.dense", mixed))
            x = self._norm(f"{layer}.attention.output", x)
            wide = add("Gelu", self._linear(f"{layer}.intermediate.dense", x))
            x = add("Add", x, self._linear(f"{layer}.output.dense", wide))
            x = self._norm(f"{layer}.output", x)
        total = add("ReduceSum", add("Mul", x, add("Unsqueeze", "mask", [2])), [1], keepdims=0)
        return add("LpNormalization", total)

    def _attend(self, name: str, x: str, penalty: str, width: int) -> str:
        add = self._add

        def heads(part: str, *order: int) -> str:
            split = add("Reshape", self._linear(f"{name}.{part}", x), [0, 0, HEADS, width])
            return add("Transpose", split, perm=order)

        scores = add("MatMul", heads("query", 0, 2, 1, 3), heads("key", 0, 2, 3, 1))
        shares = add("Softmax", add("Add", add("Div", scores, np.float32(sqrt(width))), penalty))
        mixed = add("MatMul", shares, heads("value", 0, 2, 1, 3))
        return add("Reshape", add("Transpose", mixed, perm=(0, 2, 1, 3)), [0, 0, HEADS * width])

    def _linear(self, name: str, x: str) -> str:
        product = self._add("MatMul", x, self._weights[f"{name}.weight"].T)
        return self._add("Add", product, self._weights[f"{name}.bias"])

    def _norm(self, name: str, x: str) -> str:
        scale, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return self._add("LayerNormalization", x, scale, bias, epsilon=1e-12)

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is the name of a value, or else a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        result = f"value{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def on_onnx_runtime(
    weights: dict[str, Any], shape: tuple[int, int], threads: int
) -> Callable[[Any, Any], Any]:
    """A function of tokens and a mask of that shape."""
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its threads would go on spinning in the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = _Model(weights).serialized(shape)
    session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda tokens, mask: session.run(None, {"tokens": tokens, "mask": mask})[0]
