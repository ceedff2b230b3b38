"""A recurrent layer as a Scan over single steps, so that its state can be changed between them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from shapesweep.graphs.names import Names
from shapesweep.graphs.walking import attribute

LAYERS = ("LSTM", "GRU", "RNN")
_LENGTHS, _FIRST_STATE = 4, 5  # Input slots.
_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}  # Whether each pass runs backwards.

Change = Callable[[GraphProto, str], str]  # Adds nodes that read a tensor, and gives their result.


def can_step(node: NodeProto, opset: int) -> bool:
    """Not if the rows end at lengths of their own, or the activations have parameters."""
    special = any(attribute(node, name) for name in ("layout", "activation_alpha", "activation_beta"))
    lengths = any(node.input[_LENGTHS:_FIRST_STATE])
    plain = bool(attribute(node, "hidden_size")) and not special and not lengths
    return node.op_type in LAYERS and opset >= 11 and plain


def step(graph: GraphProto, node: NodeProto, kind: int, names: Names, change: Change) -> None:
    """Replaces `node`, whose tensors have the element type `kind`. The graph is left unsorted."""

    def op(op_type: str, *inputs: str, into: GraphProto = graph, **attributes: object) -> str:
        return names.add_node(into, f"{node.name}.{op_type}", op_type, *inputs, **attributes)

    def whole(*numbers: int) -> str:
        return op("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

    states = 2 if node.op_type == "LSTM" else 1
    inputs = [*node.input, *[""] * 8][: 8 if states == 2 else 6]
    batch, hidden = op("Gather", op("Shape", inputs[0]), whole(1)), whole(attribute(node, "hidden_size"))
    one_step = op("Concat", whole(1), batch, whole(-1), axis=0)
    zeros = op("Cast", op("ConstantOfShape", op("Concat", whole(1), batch, hidden, axis=0)), to=kind)
    backwards = _BACKWARDS[attribute(node, "direction", "forward")]
    results = []
    for index, backward in enumerate(backwards):
        own = [op("Gather", name, whole(index)) if name and slot else "" for slot, name in enumerate(inputs)]
        firsts = [name or zeros for name in own[_FIRST_STATE : _FIRST_STATE + states]]
        *carried, row = (names.fresh(f"{node.name}.in") for _ in range(states + 1))
        body = helper.make_graph([], names.fresh(node.name), _typed([*carried, row], kind), [])
        own[0], own[_FIRST_STATE : _FIRST_STATE + states] = op("Reshape", row, one_step, into=body), carried
        made = [names.fresh(f"{node.name}.state") for _ in range(states)]
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        settings.pop("direction", None)
        if functions := settings.get("activations"):
            share = len(functions) // len(backwards)
            settings["activations"] = functions[index * share : (index + 1) * share]
        body.node.append(helper.make_node(node.op_type, own, ["", *made], names.fresh(node.name), **settings))
        changed = [change(body, name) for name in made]
        body.output.extend(_typed([*changed, op("Identity", changed[0], into=body)], kind))
        *lasts, every = (names.fresh(f"{node.name}.out") for _ in range(states + 1))
        scan = helper.make_node(
            "Scan",
            [*firsts, inputs[0]],
            [*lasts, every],
            names.fresh(node.name),
            body=body,
            num_scan_inputs=1,
            scan_input_directions=[backward],
            scan_output_directions=[backward],
        )
        graph.node.append(scan)
        results.append([every, *lasts])
    for slot, name in enumerate(node.output):
        if name:
            op("Concat", *(each[slot] for each in results), axis=0 if slot else 1)
            graph.node[-1].output[0] = name
    graph.node.remove(node)


def _typed(tensors: list[str], kind: int) -> list[ValueInfoProto]:
    return [helper.make_tensor_value_info(name, kind, None) for name in tensors]
