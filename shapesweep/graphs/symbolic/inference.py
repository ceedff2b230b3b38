"""Takes a graph node by node, from what is known of its inputs."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping

from onnx import GraphProto, ModelProto, TensorProto

from shapesweep.graphs import walking
from shapesweep.graphs.functions import inlined
from shapesweep.graphs.symbolic import arithmetic, layers, layout, sizes  # noqa: F401  (they fill RULES)
from shapesweep.graphs.symbolic.sizes import Dim
from shapesweep.graphs.symbolic.tensors import MOST_VALUES, RULES, Findings, Node, Tensor, Unknown

# The inputs from whose values each of these picks.
_PICKING = {
    "Slice": slice(1),
    "Gather": slice(1),
    "Pad": slice(1),
    "Concat": slice(None),
    "Where": slice(1, 3),
}


def infer(model: ModelProto, inputs: Mapping[str, Tensor]) -> Findings:
    """The sizes of the model's tensors, and what its nodes demand of them. Large weights need not be loaded."""
    model = inlined(model)
    walking.sort_nodes(model.graph)
    found = Findings(tensors=dict(inputs))
    results = _graph(model.graph, found.tensors, walking.opset(model), found, 1)
    found.outputs = {value.name: each for value, each in zip(model.graph.output, results, strict=True)}
    return found


def _constant(tensor: TensorProto) -> Tensor:
    array = walking.to_array(tensor) if math.prod(tensor.dims) <= MOST_VALUES else None
    if array is None or array.dtype.kind not in "biuf":
        return Tensor(tuple(tensor.dims))
    return Tensor.holding((array.astype(int) if array.dtype.kind == "b" else array).astype(object))


def _graph(
    graph: GraphProto, known: MutableMapping[str, Tensor], opset: int, found: Findings, when: Dim
) -> list[Tensor]:
    known.update((each.name, _constant(each)) for each in graph.initializer)
    for proto in graph.node:
        inputs = [known.get(name, Tensor()) if name else None for name in proto.input]
        node, results = Node(proto, inputs, opset, found, when), list[Tensor]()
        try:
            if (tensor := walking.constant_tensor(proto)) is not None:
                results = [_constant(tensor)]
            elif proto.op_type == "If":
                results = _branches(node, known)
            elif proto.op_type in RULES and proto.domain in walking.STANDARD:
                made = RULES[proto.op_type](node)
                if proto.op_type in _PICKING and isinstance(made, Tensor):
                    made = _with_top(made, node)
                results = [made] * len(proto.output) if isinstance(made, Tensor) else list(made)
            else:
                raise Unknown
        # A graph that breaks an operator's contract is the reference's to refuse.
        except (Unknown, ArithmeticError, IndexError, KeyError, TypeError, ValueError):
            found.blind[walking.node_label(proto)] = None
        known.update(zip(proto.output, results, strict=False))
    return [known.get(value.name, Tensor()) for value in graph.output]


def _with_top(made: Tensor, node: Node) -> Tensor:
    """Values picked from ones that grow with an axis get an unknown maximum, so a look-up by them is blind."""
    lost = made.values is None and made.top is None
    counted = any(node[slot].top is not None for slot in range(len(node.inputs))[_PICKING[node.op]])
    return Tensor(made.dims, top=node.unknown()) if lost and counted else made


def _branches(node: Node, known: MutableMapping[str, Tensor]) -> list[Tensor]:
    """Each branch's demands hold where it is taken."""
    (taken,) = node.numbers(0)
    branches = [
        _graph(
            node.attribute(name), ChainMap({}, known), node.opset, node.found, sizes.minimum(node.when, on)
        )
        for name, on in (("then_branch", taken), ("else_branch", 1 - taken))
        if on != 0
    ]
    if len(branches) == 1:
        return branches[0]
    return [_either(taken, yes, no) for yes, no in zip(*branches, strict=True)]


def _either(taken: Dim, yes: Tensor, no: Tensor) -> Tensor:
    if yes.dims is None or no.dims is None or len(yes.dims) != len(no.dims):
        return Tensor()
    return Tensor(tuple(sizes.choose(taken, a, b) for a, b in zip(yes.dims, no.dims, strict=True)))
