"""Names for new nodes and tensors."""

from __future__ import annotations

from typing import Any

from onnx import GraphProto, helper

from shapesweep.graphs.walking import all_graphs


class Names:
    """Hands out names that no node or tensor has, in the graph or in any of its subgraphs."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken: set[str] = set()
        for each in all_graphs(graph):
            self._taken.update(value.name for value in (*each.input, *each.output, *each.value_info))
            self._taken.update(tensor.name for tensor in each.initializer)
            self._taken.update(name for node in each.node for name in (node.name, *node.output))

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def add_node(self, graph: GraphProto, stem: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Appends a node that shares a fresh name with its one output, and returns that name."""
        name = self.fresh(stem)
        graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name
