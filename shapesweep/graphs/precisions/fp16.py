"""fp16 through ONNX Runtime's converter, with the repairs that its output needs."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.transformers import float16

from shapesweep.graphs import files
from shapesweep.graphs.names import Names
from shapesweep.graphs.precisions import tidying
from shapesweep.graphs.precisions.errors import ConversionError
from shapesweep.graphs.precisions.magnitudes import flush_vanishing, with_unfit_constants
from shapesweep.graphs.precisions.sizes import size_arithmetic
from shapesweep.graphs.walking import STANDARD, Index, all_graphs, all_nodes, attribute, opset, subgraphs


def to_fp16(model: ModelProto, folder: Path, kept: Collection[str]) -> ModelProto:
    """Converts a model in plain form, whose external weights are in `folder`. The result is unsorted."""
    graph = model.graph
    types = tidying.element_types(model)
    files.load_weights(model, folder)
    kept = {*kept, *with_unfit_constants(graph)}
    blocked = _blocked_nodes(model, types, kept)
    if not kept and not _computes_in_half(graph, types, blocked):
        raise ConversionError("it has no fp32 arithmetic that could run in fp16")
    _prepare(graph, types)
    _copy_shared_constants(graph, blocked)
    flush_vanishing(graph, blocked)
    original = {node.name for node in all_nodes(graph)}

    model = float16.convert_float_to_float16(
        model,
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[],
        node_block_list=blocked,
    )
    _drop_twins(model.graph)
    casts = {node.name for node in model.graph.node} - original
    _move_casts_home(model.graph, casts)
    _skip_round_trips(model.graph, casts)
    return model


def _blocked_nodes(model: ModelProto, types: dict[str, int], kept: Collection[str]) -> set[str]:
    nodes = list(all_nodes(model.graph))
    blocked = {*kept, *size_arithmetic(model.graph, types)}
    version = opset(model)
    blocked.update(node.name for node in nodes if not _has_half_form(node, types, version))

    # A constant may reach a blocked node through others, such as a Transpose of a weight.
    constant = set(Index(model.graph).constants)
    for node in nodes:
        if node.input and all(name in constant for name in node.input if name):
            constant.update(node.output)
    wanted: set[str] = set()
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            blocked.add(node.name)
        if node.name in blocked:
            wanted.update(
                name for name in node.input if name in constant and types.get(name) == TensorProto.FLOAT
            )

    # The converter does not enter a blocked If or Loop, whose body would then read half from outside.
    return blocked - {node.name for node in nodes if any(subgraphs(node))}


def _has_half_form(node: NodeProto, types: dict[str, int], version: int) -> bool:
    if node.op_type in float16.DEFAULT_OP_BLOCK_LIST:
        return False
    if node.domain not in STANDARD or not onnx.defs.has(node.op_type, version):
        return True
    if node.op_type == "Resize" and version > 10:
        return True  # The converter keeps the scales in fp32 by itself.
    schema = onnx.defs.get_schema(node.op_type, version)
    slots = [*zip(node.input, schema.inputs, strict=False), *zip(node.output, schema.outputs, strict=False)]
    return all(
        "tensor(float16)" in slot.types for name, slot in slots if types.get(name) == TensorProto.FLOAT
    )


def _computes_in_half(graph: GraphProto, types: dict[str, int], blocked: set[str]) -> bool:
    free = (n for n in all_nodes(graph) if n.name not in blocked and n.op_type not in ("Identity", "Shape"))
    return any(types.get(name) == TensorProto.FLOAT for node in free for name in (*node.input, *node.output))


def _prepare(root: GraphProto, types: dict[str, int]) -> None:
    for graph in all_graphs(root):
        # The converter casts only around declared tensors, and takes a declared initializer for half.
        ends = {value.name for value in (*graph.input, *graph.output) if value.type.tensor_type.elem_type}
        made = [name for node in graph.node for name in node.output] + [value.name for value in graph.input]
        inner = dict.fromkeys(name for name in made if name not in ends)
        tidying.retain(graph.value_info, [value.name in inner for value in graph.value_info])
        declared = {value.name for value in graph.value_info if value.type.tensor_type.elem_type}
        for name in inner:
            if name not in declared and types.get(name) == TensorProto.FLOAT:
                graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        for node in graph.node:
            # ONNX Runtime 1.23 leaves the implicit fp32 zero as it is.
            if node.op_type == "ConstantOfShape" and not node.attribute:
                zero = numpy_helper.from_array(np.zeros(1, np.float32))
                node.attribute.append(helper.make_attribute("value", zero))


def _copy_shared_constants(root: GraphProto, blocked: set[str]) -> None:
    """Gives fp32 readers their own copy of a constant that the converter would round for the others."""
    names, consumers = Names(root), Index(root).consumers
    for graph in all_graphs(root):
        for tensor in list(graph.initializer):
            readers = consumers[tensor.name]
            exact = [(n, i) for n, i in readers if n.name in blocked or (n.op_type, i) == ("Resize", 2)]
            if tensor.data_type == TensorProto.FLOAT and 0 < len(exact) < len(readers):
                copy = graph.initializer.add()
                copy.CopyFrom(tensor)
                copy.name = names.fresh(f"{tensor.name}_fp32")
                for node, slot in exact:
                    node.input[slot] = copy.name


def _drop_twins(graph: GraphProto) -> None:
    """The converter of ONNX Runtime 1.30 adds the same cast for each fp32 reader of a tensor."""
    first = {tuple(node.output): position for position, node in reversed(list(enumerate(graph.node)))}
    tidying.retain(graph.node, [first[tuple(node.output)] == n for n, node in enumerate(graph.node)])


def _move_casts_home(root: GraphProto, casts: set[str]) -> None:
    """The converter puts every cast in the main graph. Each belongs in the graph that makes its input."""
    moved: set[str] = set()
    for graph in list(all_graphs(root))[1:]:
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for node in graph.node for name in node.output)
        waiting = [node for node in root.node if node.name in casts]
        # A cast up may read a cast down.
        while ready := [node for node in waiting if node.input[0] in own and node.name not in moved]:
            graph.node.extend(ready)
            moved.update(node.name for node in ready)
            own.update(node.output[0] for node in ready)
    tidying.retain(root.node, [node.name not in moved for node in root.node])


def _skip_round_trips(graph: GraphProto, casts: set[str]) -> None:
    """Joins fp32 to fp32 directly. The converter passes through half there, where values overflow."""
    added = [node for node in all_nodes(graph) if node.name in casts]
    down = {node.output[0]: node.input[0] for node in added if attribute(node, "to") == TensorProto.FLOAT16}
    trips = [node for node in added if node.input[0] in down]
    tidying.redirect(graph, {node.output[0]: down[node.input[0]] for node in trips})
    for node in trips:
        # It survives pruning only where it makes an output.
        node.op_type, node.input[0] = "Identity", down[node.input[0]]
        del node.attribute[:]
