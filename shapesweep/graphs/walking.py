"""Walking and tidying ONNX graphs, subgraphs included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapesweep.errors import UsageError

STANDARD = ("", "ai.onnx")  # The domain of ONNX's own operators has two names.


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and every graph nested in it, outermost first."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node needs: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for inner in subgraphs(node):
        own = {value.name for value in inner.input} | {tensor.name for tensor in inner.initializer}
        own.update(name for child in inner.node for name in child.output)
        used = [name for child in inner.node for name in reads(child)] + [v.name for v in inner.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """An attribute's value, with strings decoded."""
    for each in node.attribute:
        if each.name == name:
            value = helper.get_attribute_value(each)
            return value.decode() if isinstance(value, bytes) else value
    return default


def opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD), default=0)


def sort_nodes(graph: GraphProto) -> None:
    """Puts every node after those it reads from, in place."""
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {i: [maker[name] for name in reads(node) if name in maker] for i, node in enumerate(graph.node)}
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return
    nodes = list(graph.node)
    try:
        ordered = [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        label = node_label(nodes[error.args[1][0]])
        raise UsageError(f"The model is not valid ONNX: node '{label}' depends on its own output.") from None
    del graph.node[:]
    graph.node.extend(ordered)


def node_label(node: NodeProto) -> str:
    """A node's name, or the one that TensorRT gives a nameless node."""
    return node.name or f"node_of_{next((name for name in node.output if name), node.op_type)}"


def operator_name(node: NodeProto) -> str:
    """With its domain, unless it is standard."""
    return node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def name_nodes(graph: GraphProto) -> None:
    """Gives every node a name of its own, in place. Converters derive tensor names from these."""
    taken: set[str] = set()
    for node in all_nodes(graph):
        name = node_label(node)
        while name in taken:
            name += "_"
        node.name = name
        taken.add(name)


class Index:
    """Who makes and who reads each tensor, and which tensors are constants."""

    def __init__(self, graph: GraphProto) -> None:
        self.producer: dict[str, NodeProto] = {}
        self.consumers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self.constants: dict[str, TensorProto] = {}
        for each in all_graphs(graph):
            self.constants.update((tensor.name, tensor) for tensor in each.initializer)
            for node in each.node:
                self.producer.update((name, node) for name in node.output if name)
                for slot, name in enumerate(node.input):
                    self.consumers[name].append((node, slot))
                if (tensor := constant_tensor(node)) is not None:
                    self.constants[node.output[0]] = tensor

    def constant(self, name: str) -> TensorProto | None:
        """The constant behind a tensor, seen through operators that keep its shape."""
        while name not in self.constants:
            node = self.producer.get(name)
            if node is None or node.op_type not in ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear"):
                return None
            name = node.input[0]
        return self.constants[name]

    def value(self, name: str) -> np.ndarray | None:
        """A constant's contents, unless they were left on disk."""
        tensor = self.constant(name)
        return None if tensor is None else to_array(tensor)


def to_array(tensor: TensorProto) -> np.ndarray | None:
    """None if its contents were left on disk."""
    try:
        return None if tensor.data_location == TensorProto.EXTERNAL else numpy_helper.to_array(tensor)
    except ValueError:
        return None


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """What a Constant node holds. None for any other node, and for a sparse or string constant."""
    if node.op_type != "Constant":
        return None
    for each in node.attribute:
        if each.name == "value":
            return each.t
        if each.name in ("value_int", "value_ints", "value_float", "value_floats"):
            dtype = np.int64 if "int" in each.name else np.float32
            return numpy_helper.from_array(np.array(helper.get_attribute_value(each), dtype))
    return None
