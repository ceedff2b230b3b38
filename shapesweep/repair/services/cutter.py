"""Cuts pieces from a model in a worker, each with its profile and with the reference's values."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from shapesweep.backends.protocol import Refusal
from shapesweep.graphs import files, precisions, rewrites, selections, walking
from shapesweep.graphs.precisions import native
from shapesweep.graphs.rewrites import barriers
from shapesweep.judge.gates import Gate
from shapesweep.measure import metrics, noise
from shapesweep.measure.arithmetic import ARITHMETICS
from shapesweep.measure.matching import Choice, Expected
from shapesweep.repair.services import branches, overflows
from shapesweep.repair.services.branches import Edit
from shapesweep.repair.services.cutting import Cuttable, Node
from shapesweep.repair.services.tracing import Arrays, Tracer, inferred_types
from shapesweep.repair.terms import Cut, Overflow, Piece, Scene
from shapesweep.shapes.profiles import InputRange, Point, moved
from shapesweep.store.trials import Measurement
from shapesweep.sweep.services import stored
from shapesweep.sweep.services.reference import choice_made
from shapesweep.sweep.services.rounder import Rounder

_MOST_AXES_TOLD_APART = 8
_ROUNDINGS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


class Cutter:
    """Pieces are cut from the user's model and converted afterwards, so their nodes keep their names."""

    def __init__(self, scene: Scene, scratch: Path, threads: int) -> None:
        self._scene, self._scratch, self._threads = scene, scratch, threads
        self._signature = scene.recipe.signature
        self._model = files.load(scene.model)
        walking.sort_nodes(self._model.graph)
        nodes = list(walking.all_nodes(self._model.graph))
        labels = [walking.node_label(node) for node in nodes]
        given = [node.name for node in nodes]
        walking.name_nodes(self._model.graph)
        self._given = {node.name: name for node, name in zip(nodes, given, strict=True)}
        self._labels = {node.name: (label, node.op_type) for node, label in zip(nodes, labels, strict=True)}
        self._latest: tuple[tuple[Edit, ...], Tracer] | None = None
        self._convolutions = ARITHMETICS[scene.yardstick.arithmetic].convolutions
        self._half = scene.runs and scene.precision.startswith("fp16")

    def labels(self) -> dict[str, tuple[str, str]]:
        """Each node's label in the user's model, which need not be unique, and its operator."""
        return self._labels

    def outline(self, edits: tuple[Edit, ...]) -> list[Node]:
        return self._tracer(edits).graph.outline()

    def edits(self, piece: Piece) -> list[Edit]:
        graph = self._tracer(piece.edits).graph
        index = walking.Index(graph.model.graph)
        nodes = [graph.nodes[name] for name in piece.nodes if name in graph.nodes]
        return [edit for node in nodes for edit in branches.edits(node, index)]

    def _tracer(self, edits: tuple[Edit, ...]) -> Tracer:
        if self._latest is None or self._latest[0] != edits:
            model, scene = self._model, self._scene
            if edits:
                model = ModelProto()
                model.CopyFrom(self._model)
            for edit in edits:
                branches.apply(model.graph, edit)
            graph = Cuttable(model, [each.name for each in self._signature.inputs if each.values])
            self._latest = (
                edits,
                Tracer(graph, scene.recipe, scene.model.parent, self._scratch, self._threads),
            )
        return self._latest[1]

    def cut(self, piece: Piece, folder: Path, harmful: Collection[str]) -> Cut:
        """Replaces `folder`. Refuses a piece that cannot stand alone. `harmful` are the overflows that count."""
        scene, tracer = self._scene, self._tracer(piece.edits)
        nodes, fed = self._closure(tracer, piece.nodes)
        inputs, ranges = self._inputs(tracer, fed)
        model = tracer.graph.extract(nodes, inputs, ())
        self._declare_outputs(model, tracer, tracer.graph.ends(nodes))
        outputs = [value.name for value in model.graph.output]
        if any(edit.action == "bypass" for edit in piece.edits):
            for case in scene.recipe.cases:  # A builder may rightly refuse what a bypass has broken.
                tracer.values(outputs, scene.point, case)
        shutil.rmtree(folder, ignore_errors=True)
        feeds: Arrays = {}
        reference, expected = None, None
        try:
            feeds = tracer.values(fed, scene.point, scene.case)
            reference = folder / "reference"
            stored.write(reference, feeds, Expected({}))
            expected = self._expected(tracer, model, harmful)
            stored.write(reference, feeds, expected)
        except (Refusal, MemoryError):
            if scene.runs:
                raise
        plain = self._save(model, folder / "model.onnx", feeds, tracer.graph.outputs)
        if reference and expected and scene.runs:
            found = Rounder(plain, self._threads).measure(feeds, expected, (), scene.yardstick)
            stored.write_noise(reference, scene.yardstick, found)
        before = tuple(folder / f"before-{index}" for index in range(len(scene.before)))
        for place, call in zip(before, scene.before, strict=True):
            stored.write(place, tracer.values(fed, *call), Expected({}))
        return Cut(folder / "model.onnx", tuple(nodes), ranges, reference, self._batch(), before)

    def _closure(self, tracer: Tracer, kept: Sequence[str]) -> tuple[list[str], list[str]]:
        """Grows past each tensor that cannot be fed. One too large for fp16 would overflow on the way in."""
        scene = self._scene
        uncut: set[str] = set()
        while True:
            nodes, fed = tracer.graph.closure(kept, uncut)
            inner = [name for name in fed if name in tracer.graph.maker]
            forms = tracer.forms(inner, scene.point, scene.case)
            unfit = {name for name in inner if forms[name] is None}
            if self._half and not unfit:
                values = tracer.values(inner, scene.point, scene.case)
                unfit = {name for name in inner if overflows.peak(values[name]) > overflows.HALF_MAX}
            if not unfit:
                return nodes, fed
            uncut |= unfit

    def _inputs(
        self, tracer: Tracer, fed: Sequence[str]
    ) -> tuple[list[ValueInfoProto], dict[str, InputRange]]:
        """A cut tensor varies as it does within the profile. Dimensions that vary alike share a name."""
        scene, signature = self._scene, self._signature
        inner = [name for name in fed if name in tracer.graph.maker]
        low, opt, high = scene.profile.points
        apart = [moved(low, axis, high[axis]) for axis in scene.profile.box.varying[:_MOST_AXES_TOLD_APART]]
        seen: dict[Point, dict[str, tuple[int, ...]]] = {}
        here = {name: form for name, form in tracer.forms(inner, scene.point, scene.case).items() if form}
        for point in dict.fromkeys(
            [scene.point, low, opt, high, *apart, *(call.point for call in scene.before)]
        ):
            forms = tracer.forms(inner, point, scene.case)
            shapes = {n: f.shape for n, f in forms.items() if f and len(f.shape) == len(here[n].shape)}
            if len(shapes) == len(inner):
                seen[point] = shapes
        names = {tuple(signature.sizes(point)[axis] for point in seen): axis for axis in signature.all_axes}
        inputs = [tracer.inputs[name] for name in fed if name not in inner]
        ranges = {name: span for name, span in signature.ranges(scene.profile).items() if name in fed}
        for name in inner:
            courses = list(zip(*(shapes[name] for shapes in seen.values()), strict=True))
            dims = [
                each[0] if len(set(each)) == 1 else names.setdefault(each, f"cut_{len(names)}")
                for each in courses
            ]
            inputs.append(helper.make_tensor_value_info(name, here[name].element, dims))
            if any(isinstance(dim, str) for dim in dims):
                best = seen.get(opt, seen[scene.point])[name]
                ranges[name] = InputRange(tuple(map(min, courses)), best, tuple(map(max, courses)))
        return inputs, ranges

    def _declare_outputs(self, model: ModelProto, tracer: Tracer, names: Sequence[str]) -> None:
        forms = tracer.forms(names, self._scene.point, self._scene.case)
        known = {name: (form.element, len(form.shape)) for name, form in forms.items() if form}
        if not self._scene.runs and len(known) < len(names):
            # The reference cannot get past the fault, so the last resort is to go by the node's first input.
            types = {value.name: value.type.tensor_type for value in model.graph.input}
            declared = tracer.graph.model.graph.output
            types |= {value.name: value.type.tensor_type for value in declared} | inferred_types(model)
            for name in (name for name in names if name not in known):
                sources = [name, *tracer.graph.reads[tracer.graph.maker[name]]]
                kinds = [types[each] for each in sources if each in types and types[each].elem_type]
                rank = next((len(kind.shape.dim) for kind in kinds if kind.HasField("shape")), 1)
                known[name] = (kinds[0].elem_type if kinds else TensorProto.FLOAT, rank)
        if not known:
            raise Refusal("The piece has no outputs.")
        model.graph.output.extend(
            helper.make_tensor_value_info(name, known[name][0], [None] * known[name][1])
            for name in names
            if name in known
        )

    def _expected(self, tracer: Tracer, model: ModelProto, harmful: Collection[str] = ()) -> Expected:
        names = [value.name for value in model.graph.output if value.name in tracer.graph.maker]
        chosen = selections.find(model.graph, walking.Index(model.graph))
        inner = [n for each in chosen for n in (each.scores, each.chosen) if n in tracer.graph.maker]
        values = tracer.values([*names, *inner], self._scene.point, self._scene.case)
        outputs = {name: values[name] for name in names if isinstance(values[name], np.ndarray)}
        cut = [name for name in outputs if name not in tracer.graph.outputs]
        blind = {name: words for name, array in outputs.items() if (words := metrics.blindness(array))}
        if self._half:
            large = (name for name in cut if overflows.peak(outputs[name]) > overflows.HALF_MAX)
            blind |= {name: "too large" for name in large if not harmful}
        # Integers on the way to an output may have been rounded from floats, so a few may flip.
        choices = [*(choice_made(each, values) for each in chosen), Choice("threshold", (), cut)]
        return Expected(outputs, self._batch(), choices, blind=blind)

    def _batch(self) -> int:
        return 1 if self._signature.batch is None else self._scene.point[self._signature.batch]

    def _save(self, model: ModelProto, target: Path, feeds: Arrays, outputs: Collection[str]) -> Path:
        """Returns the file of the piece before any conversion."""
        scene = self._scene
        # A compiler words its message otherwise for a nameless node, so each gets back the name that it had.
        for node in walking.all_nodes(model.graph):
            node.name = self._given.get(node.name, node.name)
        plain = target.with_name("unconverted.onnx") if scene.converts else target
        files.save(model, plain, scene.model.parent)
        if not scene.converts:
            return plain
        kept = set(scene.yardstick.kept).intersection(map(walking.node_label, walking.all_nodes(model.graph)))
        try:
            precisions.convert(plain, target, scene.precision, lambda: [feeds], kept, self._convolutions)
        except precisions.ConversionError:  # There is nothing in it to convert.
            files.save(files.load(plain), target, plain.parent)
            return plain
        if scene.precision == "fp16":
            _leave_in_half(target, outputs)
        return plain

    def overflows(self, point: Point, case: str, gate: Gate) -> list[Overflow]:
        tracer = self._tracer(())
        names = [name for name in tracer.graph.outputs if name in tracer.graph.maker]
        right = {n: a for n, a in tracer.values(names, point, case).items() if isinstance(a, np.ndarray)}

        scene, expected = self._scene, Expected(right)
        feeds = scene.recipe.feeds(self._signature.sizes(point), case)
        known = Rounder(scene.model, self._threads).measure(feeds, expected, (), scene.yardstick)

        def spoils(given: Arrays) -> bool:
            try:
                got = tracer.values(names, point, case, given)
            except Refusal:
                return True
            return "inaccurate" in map(gate.output_status, noise.compare(got, expected, known))

        return overflows.find(tracer, point, case, spoils)

    def carried(self, piece: Piece, given: Arrays | None) -> list[Measurement]:
        """How far off the piece is on the reference, with some of its tensors given by an engine.

        With None, its inputs are rounded to the precision instead.
        """
        scene, tracer = self._scene, self._tracer(piece.edits)
        nodes, fed = self._closure(tracer, piece.nodes)
        ends = [ValueInfoProto(name=name) for name in tracer.graph.ends(nodes)]
        expected = self._expected(tracer, tracer.graph.extract(nodes, (), ends))
        exact = tracer.values(fed if given is None else list(given), scene.point, scene.case)
        if given is None:
            kind = _ROUNDINGS.get(scene.precision.removesuffix("-weak"), np.float32)
            given = {name: array.astype(kind) for name, array in exact.items() if array.dtype.kind == "f"}
        typed = {name: array.astype(exact[name].dtype) for name, array in given.items()}
        got = tracer.values(list(expected.outputs), scene.point, scene.case, typed)
        return noise.compare(got, expected, {}, 0.0)

    def mix(self, target: Path, kept: Collection[str], cases: Sequence[tuple[Point, str]]) -> None:
        """Writes the whole model in the precision, but for the nodes with these labels."""
        scene = self._scene
        feeds = [scene.recipe.feeds(self._signature.sizes(point), case) for point, case in cases]
        try:
            precisions.convert(
                scene.model,
                target,
                scene.precision,
                lambda: feeds,
                {*kept, *scene.yardstick.kept},
                self._convolutions,
            )
        except precisions.ConversionError as error:
            raise Refusal(str(error)) from error
        model = onnx.load(target, load_external_data=False)
        model.metadata_props.add(key=native.MARK, value=scene.precision)
        target.write_bytes(model.SerializeToString())

    def rewrite(
        self, target: Path, name: str, labels: Collection[str] | None, least: Mapping[str, int]
    ) -> list[str]:
        return rewrites.rewrite_file(self._scene.model, target, [name], labels, least=least)

    def barrier_candidates(self, ranks: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        return barriers.candidates(files.load(self._scene.model), ranks)

    def with_barriers(self, target: Path, tensors: Mapping[str, tuple[int, int]]) -> None:
        barriers.mark(model := files.load(self._scene.model), tensors)
        files.save(model, target, self._scene.model.parent)

    def objection(self, candidate: Path) -> str:
        """What `onnx.checker` has against a remedy's model. What it has against the original is let pass."""
        failure = files.check_failure(candidate)
        return (
            f"onnx.checker rejects it ({failure})"
            if failure and not files.check_failure(self._scene.model)
            else ""
        )


def _leave_in_half(path: Path, outputs: Collection[str]) -> None:
    """A cut tensor is fp16 in the whole model. A compiler could fuse a cast up away, and the rounding too."""
    model = onnx.load(path, load_external_data=False)
    types, index = inferred_types(model), walking.Index(model.graph)
    for value in model.graph.output:
        node = index.producer.get(value.name)
        if value.name in outputs or node is None or node.op_type != "Cast" or value.name in index.consumers:
            continue
        half = node.input[0] in types and types[node.input[0]].elem_type == TensorProto.FLOAT16
        if half and value.type.tensor_type.elem_type == TensorProto.FLOAT:
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    path.write_bytes(model.SerializeToString())
