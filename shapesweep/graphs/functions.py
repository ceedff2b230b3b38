"""Local functions, which every reader of a graph needs replaced by their bodies."""

from __future__ import annotations

from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, GraphProto, ModelProto, inliner

from shapesweep.errors import UsageError
from shapesweep.graphs.walking import all_nodes, sort_nodes


def inlined(model: ModelProto) -> ModelProto:
    """A copy with each call replaced by the function's body, or the model itself if it has none.

    ONNX's inliner forgets a function's default attributes. So callers are inlined before what they call, and
    each call is first given those.
    """
    if not model.functions:
        return model
    sort_nodes(model.graph)  # Calls are numbered in turn, and every reader of a file must get the same names.
    _share_imports(model)
    functions = list(model.functions)
    callers: dict[tuple[str, str], set[tuple[str, str]]] = {(f.domain, f.name): set() for f in functions}
    for function in functions:
        for node in all_nodes(GraphProto(node=function.node)):
            callers.get((node.domain, node.op_type), set()).add((function.domain, function.name))
    try:
        levels = TopologicalSorter(callers)
        levels.prepare()
        while ready := levels.get_ready():
            for function in (each for each in functions if (each.domain, each.name) in ready):
                _add_defaults(model.graph, function)
            model = inliner.inline_selected_functions(model, list(ready))
            levels.done(*ready)
    except CycleError:
        raise UsageError("A local function of the model calls itself, which ONNX forbids.") from None
    except RuntimeError as error:
        raise UsageError(f"A local function of the model cannot be inlined: {error}") from None
    return model


def _add_defaults(graph: GraphProto, function: FunctionProto) -> None:
    wanted = function.domain, function.name, function.overload
    for call in (n for n in all_nodes(graph) if (n.domain, n.op_type, n.overload) == wanted):
        given = {each.name for each in call.attribute}
        call.attribute.extend(each for each in function.attribute_proto if each.name not in given)


def _share_imports(model: ModelProto) -> None:
    """A function may import another version than the model does, but only where its operators are the same."""
    versions = {each.domain: each.version for each in model.opset_import}
    for each in (each for function in model.functions for each in function.opset_import):
        if each.domain not in versions:
            model.opset_import.append(each)
        each.version = versions.setdefault(each.domain, each.version)
