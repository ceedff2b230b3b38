"""What a sweep needs to know about a model, read without its weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from shapesweep.errors import UsageError
from shapesweep.graphs import files, selections, skeleton, walking
from shapesweep.graphs.functions import inlined
from shapesweep.graphs.precisions.native import has_fp32, native_precision
from shapesweep.graphs.rewrites.barriers import BARRIER
from shapesweep.inputs import roles, uses
from shapesweep.shapes.axes import Signature, Tensor, is_placeholder
from shapesweep.store import ids

_CONTAINERS = {
    "sequence_type": "a sequence",
    "map_type": "a map",
    "optional_type": "an optional",
    "sparse_tensor_type": "sparse",
}


@dataclass(frozen=True)
class ModelInfo:
    """`files` are the model and its external weights. `nodes` maps node and tensor names to their node."""

    path: Path
    files: tuple[Path, ...]
    signature: Signature
    outputs: tuple[Tensor, ...]
    roles: Mapping[str, roles.Role]
    selections: tuple[selections.Selection, ...]
    operators: Mapping[str, int]
    nodes: Mapping[str, str]
    opset: int
    native: str | None
    has_fp32: bool
    fixed: tuple[str, ...] = ()  # The outputs that depend on shapes alone.
    sigmoids: tuple[str, ...] = ()
    barriers: tuple[str, ...] = ()  # Outputs that only stop a fusion. They are not among `outputs`.
    comparisons: tuple[str, ...] = ()  # The results of comparing an input with a constant.

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def digest(self) -> str:
        return ids.of_files(self.files)


def read(path: Path) -> ModelInfo:
    """Raises UsageError, naming the cause, for a file that is not a whole ONNX model."""
    stored = skeleton.load(path)
    model = inlined(stored)
    graph = model.graph
    index = walking.Index(graph)
    # Runtimes take nodes in any order. The index keeps the file's, which the synthetic data follows.
    walking.sort_nodes(graph)
    signature = _signature(graph, index)
    # A compiler may name the call of a function, or a node inside it.
    named = [n for each in (graph, stored.graph) for n in walking.all_nodes(each) if n.op_type != "Constant"]
    return ModelInfo(
        path=path.absolute(),
        files=(path.absolute(), *_weight_files(path, stored)),
        signature=signature,
        outputs=tuple(_output(each) for each in graph.output if each.doc_string != BARRIER),
        barriers=tuple(each.name for each in graph.output if each.doc_string == BARRIER),
        roles=roles.infer(signature, index),
        selections=selections.find(graph, index),
        operators=dict(Counter(map(walking.operator_name, walking.all_nodes(graph)))),
        nodes={
            name: walking.node_label(n) for n in named for name in (*n.output, walking.node_label(n)) if name
        },
        opset=walking.opset(model),
        native=native_precision(model),
        has_fp32=has_fp32(model),
        fixed=selections.fixed_outputs(graph, [each.name for each in signature.inputs if not each.values]),
        sigmoids=selections.sigmoid_outputs(graph, index),
        comparisons=tuple(
            node.output[0]
            for each in signature.inputs
            if not each.values
            for node, _ in uses.comparisons(each.name, index)
        ),
    )


def _signature(graph: GraphProto, index: walking.Index) -> Signature:
    # Older exporters list initializers as inputs too. They are constants.
    constants = {each.name for each in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    inputs, shared = [], defaultdict(list)
    for value in graph.input:
        if value.name in constants:
            continue
        dtype = _dtype(value)
        if dtype in ("", "object"):
            raise UsageError(f"Input '{value.name}' is not a tensor of numbers, which TensorRT requires.")
        if not value.type.tensor_type.HasField("shape"):
            raise UsageError(
                f"Input '{value.name}' has no declared rank. Export the model with input shapes."
            )
        dims: list[int | str] = []
        for position, dim in enumerate(_declared(value)):
            own = f"{value.name}[{position}]"
            if shares := isinstance(dim, str) and is_placeholder(dim):
                shared[str(dim)].append(own)
            dims.append(own if dim == "" or shares else dim)
        count = roles.shape_values(Tensor(value.name, dtype, tuple(dims)), index)
        inputs.append(
            Tensor(value.name, dtype, tuple(dims), tuple(f"{value.name}[{i}]" for i in range(count)))
        )
    return Signature(tuple(inputs), (), {k: tuple(v) for k, v in shared.items() if len(v) > 1} or None)


def _output(value: ValueInfoProto) -> Tensor:
    if kind := _CONTAINERS.get(value.type.WhichOneof("value") or ""):
        raise UsageError(
            f"Output '{value.name}' is {kind}, and TensorRT requires tensors. "
            "Export the model so that it returns each tensor as an output of its own."
        )
    return Tensor(value.name, _dtype(value), _declared(value))


def _declared(value: ValueInfoProto) -> tuple[int | str, ...]:
    """A dimension with neither a size nor a name is ''."""
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    )


def _dtype(value: ValueInfoProto) -> str:
    element = value.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(element).name if element in helper.get_all_tensor_dtypes() else ""


def _weight_files(path: Path, model: ModelProto) -> list[Path]:
    needed: dict[Path, int] = defaultdict(int)
    for tensor in files.tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            entry = {each.key: each.value for each in tensor.external_data}
            file = path.absolute().parent / entry.get("location", "")
            needed[file] = max(needed[file], int(entry.get("offset") or 0) + int(entry.get("length") or 0))
    for file, size in needed.items():
        if not file.is_file():
            raise UsageError(f"The external weights of {path.name} are missing: copy them to {file}.")
        if file.stat().st_size < size:
            raise UsageError(
                f"The external weights {file} are truncated or a Git LFS pointer: "
                f"{file.stat().st_size:,} bytes, where {path.name} needs {size:,}."
            )
    return sorted(needed)
