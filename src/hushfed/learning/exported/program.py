"""A list of ONNX nodes on tensors of fixed shapes, and its file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hushfed.data.clients import Array

IR_VERSION, OPSET = 8, 18
FLOAT, INT64, BOOL = 1, 7, 9  # ONNX's numbers for them.


class Symbol(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Node(NamedTuple):
    operator: str
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    attributes: dict[str, Any]


@dataclass
class Program:
    inputs: list[Symbol] = field(default_factory=list)
    outputs: list[Symbol] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[Symbol, Array] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    _known: dict[Any, Symbol] = field(default_factory=dict)

    def add(
        self, operator: str, inputs: Sequence[Symbol], shape: Sequence[int], **attributes: Any
    ) -> Symbol:
        result = Symbol(f"v{len(self.nodes)}", tuple(shape))
        self.nodes.append(Node(operator, inputs, [result], attributes))
        return result

    def constant(self, values: Array) -> Symbol:
        key = values.dtype, values.shape, values.tobytes()
        symbol = self._known.setdefault(key, Symbol(f"c{len(self._known)}", values.shape))
        self.constants.setdefault(symbol, values.copy())
        return symbol

    def integers(self, values: Any) -> Symbol:
        return self.constant(np.array(values, np.int64))

    def finish(self, outputs: dict[str, Symbol]) -> None:
        """It names the outputs, and drops whatever they do not need."""
        for name, symbol in outputs.items():
            self.outputs.append(Symbol(name, symbol.shape))
            self.nodes.append(Node("Identity", [symbol], self.outputs[-1:], {}))
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {s: values for s, values in self.constants.items() if s in needed}

    @property
    def values(self) -> int:
        """In all of its tensors together."""
        made = (symbol for node in self.nodes for symbol in node.outputs)
        return sum(math.prod(symbol.shape) for symbol in (*self.inputs, *self.constants, *made))

    @property
    def multiplications(self) -> int:
        products = (node for node in self.nodes if node.operator == "MatMul")
        return sum(math.prod(n.outputs[0].shape) * n.inputs[0].shape[-1] for n in products)

    @property
    def most_bytes(self) -> int:
        """The file is no larger."""
        nodes = sum(96 + 9 * len(node.inputs) for node in self.nodes)
        constants = sum(48 + values.nbytes for values in self.constants.values())
        return 128 * len(self.inputs) + 1024 + nodes + constants

    def to_onnx(self) -> bytes:
        """The file holds no name or path from the model's code."""
        from onnx import helper, numpy_helper

        def declared(symbols: Sequence[Symbol]) -> list[Any]:
            return [helper.make_tensor_value_info(name, FLOAT, shape) for name, shape in symbols]

        nodes = [
            helper.make_node(
                operator, [s.name for s in inputs], [s.name for s in outputs], **attributes
            )
            for operator, inputs, outputs, attributes in self.nodes
        ]
        constants = [numpy_helper.from_array(v, s.name) for s, v in self.constants.items()]
        graph = helper.make_graph(
            nodes, "hushfed", declared(self.inputs), declared(self.outputs), constants
        )
        versions = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=versions)
        helper.set_model_props(model, self.metadata)
        return bytes(model.SerializeToString())
