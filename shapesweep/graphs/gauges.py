"""Reads the largest magnitude of inner tensors, those inside If and Loop included."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from shapesweep.graphs.names import Names
from shapesweep.graphs.walking import all_graphs, all_nodes, attribute, node_label, subgraphs


def add_gauges(model: ModelProto, wanted: Container[str]) -> list[str]:
    """Gives a model in plain form one output: the peak of each tensor returned, or 0 where it is not computed.

    The `wanted` tensors must be fp32. Some of the names returned are empty.
    """
    graph = model.graph
    tensors, peaks = _gauge(graph, wanted, Names(graph))
    graph.ClearField("output")
    graph.output.append(helper.make_tensor_value_info(peaks, TensorProto.FLOAT, None))
    return tensors


def add_branch_marks(model: ModelProto) -> dict[str, str]:
    """Puts a tensor that is 1 into each branch of each If. Returns what to call each, by the tensor's name."""
    names, marks = Names(model.graph), {}
    for node in [each for each in all_nodes(model.graph) if each.op_type == "If"]:
        for branch in ("then", "else"):
            one, body = names.fresh("one"), attribute(node, f"{branch}_branch")
            body.initializer.append(numpy_helper.from_array(np.ones(1, np.float32), one))
            mark = names.add_node(body, "mark", "Identity", one)
            marks[mark] = f"the {branch} branch of {node_label(node)}"
    return marks


def _gauge(graph: GraphProto, wanted: Container[str], names: Names) -> tuple[list[str], str]:
    """The tensors measured here and in subgraphs, and the name of the vector of their peaks."""

    def op(where: GraphProto, kind: str, *inputs: str, **attributes: object) -> str:
        return names.add_node(where, f"peak_{len(where.node)}", kind, *inputs, **attributes)

    def constant(where: GraphProto, array: np.ndarray) -> str:
        return op(where, "Constant", value=numpy_helper.from_array(array))

    nodes, vector = list(graph.node), constant(graph, np.array([-1], np.int64))
    made = [name for node in nodes if node.op_type != "Constant" for name in node.output]
    tensors = [n for n in (*(v.name for v in graph.input), *made) if n in wanted]
    parts = [op(graph, "Reshape", op(graph, "ReduceMax", op(graph, "Abs", name)), vector) for name in tensors]
    # Each gauge follows its tensor at once, so that a runtime which keeps to this order holds few tensors at a time.
    places = {vector: -1} | {name: index for index, node in enumerate(nodes) for name in node.output if name}
    for node in graph.node[len(nodes) + 1 :]:
        places[node.output[0]] = places.get(node.input[0], -1)
    graph.node.sort(key=lambda node: places[next(filter(None, node.output))])
    for node in (each for each in nodes if each.op_type in ("If", "Loop")):
        bodies = [(body, *_gauge(body, wanted, names)) for body in subgraphs(node)]
        for body, _, own in bodies:  # The branch that is not taken reports zeros.
            pieces = [p if b is body else constant(body, np.zeros(len(t), np.float32)) for b, t, p in bodies]
            joined = op(body, "Concat", *pieces, axis=0) if len(bodies) > 1 else own
            body.output.append(helper.make_tensor_value_info(joined, TensorProto.FLOAT, None))
        node.output.append(names.fresh("peaks"))
        inner = [name for _, own, _ in bodies for name in own]
        # A loop gives a row for each turn, and pooling takes the largest at any opset.
        table = op(
            graph, "Reshape", node.output[-1], constant(graph, np.array([1, -1, len(inner)], np.int64))
        )
        table = op(graph, "Concat", table, constant(graph, np.zeros((1, 1, len(inner)), np.float32)), axis=1)
        pooled = op(graph, "GlobalMaxPool", op(graph, "Transpose", table, perm=[0, 2, 1]))
        parts.append(op(graph, "Reshape", pooled, vector))
        tensors += inner
    return [*tensors, ""], op(graph, "Concat", *parts, constant(graph, np.zeros(1, np.float32)), axis=0)


def add_outcome_marks(model: ModelProto, comparisons: Container[str]) -> dict[str, str]:
    """Adds a tensor for each way that these comparisons can come out. Returns what a peak of 0 in each means."""
    names, marks = Names(model.graph), {}
    for graph in all_graphs(model.graph):
        for node in [each for each in graph.node if each.output[0] in comparisons]:
            opposite = names.add_node(graph, "opposite", "Not", node.output[0])
            for truth, source in (("true", node.output[0]), ("false", opposite)):
                mark = names.add_node(graph, "mark", "Cast", source, to=TensorProto.FLOAT)
                marks[mark] = f"{node_label(node)} was never {truth}"
    return marks
