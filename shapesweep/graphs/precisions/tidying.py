"""Bringing a model into the plain form that the converters assume, without changing what it computes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from shapesweep.errors import unknown
from shapesweep.graphs.functions import inlined
from shapesweep.graphs.names import Names
from shapesweep.graphs.precisions.errors import ConversionError
from shapesweep.graphs.walking import (
    all_graphs,
    all_nodes,
    constant_tensor,
    name_nodes,
    node_label,
    opset,
    reads,
    sort_nodes,
    subgraphs,
)


def tidy(model: ModelProto, labels: Collection[str]) -> tuple[ModelProto, set[str]]:
    """The model in plain form, and the names there of the nodes with these labels and of those inside them.

    In plain form the nodes are sorted; node and tensor names are unique across subgraphs; float
    constants are initializers, read directly and never listed as inputs; and no node reads an output
    unless it is also an input.
    """
    model = inlined(model)
    graph = model.graph
    sort_nodes(graph)
    known = [node_label(node) for node in all_nodes(graph)]
    if missing := set(labels).difference(known):
        raise ConversionError(str(unknown("node", min(missing), known)))
    chosen = [node for node in all_nodes(graph) if node_label(node) in labels]
    chosen += [inner for node in chosen for body in subgraphs(node) for inner in all_nodes(body)]
    name_nodes(graph)
    kept = {node.name for node in chosen}

    constants = {tensor.name for tensor in graph.initializer}
    retain(graph.input, [value.name not in constants for value in graph.input])
    model.ir_version = max(model.ir_version, 4)  # Before 4, initializers had to be inputs.
    names = Names(graph)
    _separate_scopes(graph, {}, set(), names)
    _shield_outputs(graph, names)
    _lift_constants(graph)
    return model, kept


def element_types(model: ModelProto) -> dict[str, int]:
    """The element type of every tensor for which it can be inferred. Names must be unique."""
    types = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        for value in (*graph.value_info, *graph.input, *graph.output):
            if value.type.tensor_type.elem_type:
                types[value.name] = value.type.tensor_type.elem_type
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    return types


def raise_opset(model: ModelProto, version: int) -> ModelProto:
    """The model, still in plain form, at this opset or a later one."""
    if opset(model) >= version:
        return model
    try:
        raised = onnx.version_converter.convert_version(model, version)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ConversionError(
            f"it needs opset {version}, and ONNX cannot raise this model from {opset(model)}. "
            f"Export it at opset {version}. ({error})"
        ) from error
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    raised.ir_version = max(model.ir_version, needed)
    return tidy(raised, ())[0]


def redirect(graph: GraphProto, replacements: Mapping[str, str]) -> None:
    """Makes every node read the replacement of a tensor."""
    for node in all_nodes(graph):
        node.input[:] = [replacements.get(name, name) for name in node.input]


def prune(graph: GraphProto) -> None:
    """Drops the nodes and initializers that no output depends on. The nodes must be sorted."""
    needed = {value.name for value in graph.output}
    alive = []
    for node in reversed(graph.node):
        alive.append(not needed.isdisjoint(node.output))
        if alive[-1]:
            for inner in subgraphs(node):
                prune(inner)
            needed.update(reads(node))
    retain(graph.node, alive[::-1])
    needed.update(value.name for value in graph.input)  # One that is listed as an input would have to be fed.
    retain(graph.initializer, [tensor.name in needed for tensor in graph.initializer])


def retain(field: Any, wanted: Sequence[bool]) -> None:
    """Filters a repeated protobuf field without copying what stays."""
    for position in reversed(range(len(wanted))):
        if not wanted[position]:
            del field[position]


def _separate_scopes(graph: GraphProto, outer: Mapping[str, str], seen: set[str], names: Names) -> None:
    own = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    own += [name for node in graph.node for name in node.output if name]
    renamed = {**outer, **{name: names.fresh(name) for name in own if name in seen}}
    seen.update(own)
    _rename(graph, renamed)
    for node in graph.node:
        for inner in subgraphs(node):
            _separate_scopes(inner, renamed, seen, names)


def _rename(graph: GraphProto, renamed: Mapping[str, str]) -> None:
    if not renamed:
        return
    declared: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for each in declared:
        each.name = renamed.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]


def _shield_outputs(graph: GraphProto, names: Names) -> None:
    """Puts an Identity before each output that is also a constant or read by a node."""
    shared = {name for node in graph.node for name in reads(node)}
    shared.update(tensor.name for tensor in graph.initializer)
    shared.update(node.output[0] for node in graph.node if node.op_type == "Constant")
    shared.difference_update(value.name for value in graph.input)
    outputs = [value.name for value in graph.output]
    renamed = {name: names.fresh(name) for name in outputs if name in shared}
    for each in all_graphs(graph):
        _rename(each, renamed)
    for value, name in zip(graph.output, outputs, strict=True):
        value.name = name
    for name, inner in renamed.items():
        graph.node.append(helper.make_node("Identity", [inner], [name], names.fresh(f"{name}_output")))


def _lift_constants(root: GraphProto) -> None:
    # PyTorch's exporter stores equal weights once, and reaches the copies through Identity.
    origin: dict[str, str] = {}
    for graph in all_graphs(root):
        origin.update((t.name, t.name) for t in graph.initializer if t.data_type == TensorProto.FLOAT)
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            if outputs.intersection(node.output):
                continue
            if node.op_type == "Identity" and node.input[0] in origin:
                origin[node.output[0]] = origin[node.input[0]]
            elif (tensor := constant_tensor(node)) is not None and tensor.data_type == TensorProto.FLOAT:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = origin[node.output[0]] = node.output[0]
        retain(graph.node, [not any(name in origin for name in node.output) for node in graph.node])
    redirect(root, origin)
