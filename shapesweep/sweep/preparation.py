"""The model under test and its data, checked and made ready. Bad input is refused here, before any build."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from shapesweep.errors import UsageError, unknown
from shapesweep.graphs import skeleton
from shapesweep.inputs import info
from shapesweep.inputs.data import Recipe
from shapesweep.inputs.info import ModelInfo
from shapesweep.inputs.samples import MAX_SAMPLES, Pixels
from shapesweep.isolation.environment import environment
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed
from shapesweep.options import Options, check_outputs
from shapesweep.options.read import values as read_values
from shapesweep.options.traffic import read_traffic
from shapesweep.planning import grid
from shapesweep.rules import demands
from shapesweep.rules.demands import Reading
from shapesweep.shapes import cases, request, text
from shapesweep.shapes.axes import Tie
from shapesweep.shapes.request import Request
from shapesweep.shapes.space import Space
from shapesweep.store import folders, ids
from shapesweep.store.files import Watch
from shapesweep.store.sweeps import METHOD
from shapesweep.sweep import lanes, past_data
from shapesweep.sweep.services import Files


@dataclass(frozen=True)
class PreparedModel:
    """`data_key` covers all that the inputs and the expected outputs depend on.

    `unrewritten` is the model before --rewrite, if that changed it, and `given_digest` is of the user's file.
    """

    model: ModelInfo
    reference: ModelInfo
    request: Request
    recipe: Recipe
    reading: Reading
    asked_axes: tuple[str, ...]  # Those that were free before the graph tied any.
    renamed: Mapping[str, str] | None = None  # The old name of each axis that was split from another.
    digest: str = ""
    given_digest: str = ""
    reference_digest: str = ""
    data_key: str = ""
    unrewritten: ModelInfo | None = None
    files: Mapping[str, str] | None = None


def check(options: Options) -> PreparedModel:
    """Refuses whatever can be refused without a worker."""
    checked = read(options.model, options)
    if not options.inputs:
        check_size(checked, options)
    return checked


def check_size(prepared: PreparedModel, options: Options) -> None:
    count = len(options.backend) * len(lanes.precisions(options.precision, prepared.model.native))
    space = Space(prepared.request.signature, prepared.request.envelope())
    grid.check_size(options.grid, prepared.request, space, options.levels, count)


def read(path: Path, options: Options) -> PreparedModel:
    """Quick checks that need no worker."""
    model = info.read(path)
    reference = info.read(options.reference_model) if options.reference_model else model
    _check_same_interface(model, reference)
    check_outputs(options.tolerances, [each.name for each in model.outputs])
    ends = [shape for each in options.profile for end, shape in each.items() if end != "value"]
    typed = [*options.min, *options.opt, *options.max, *ends]
    signature, renamed = request.separated(model.signature, typed)
    own_values = [read_values(each.get("value", {})) for each in options.profile]
    for name in (*options.range, *(name for each in own_values for name in each), *options.value):
        signature.input(name)
    for name, values in options.value.items():
        dims = signature.input(name).dims
        if len(values) > 1 and len(values) not in (
            dims[-1:] and dims[-1],
            math.prod(d for d in dims if isinstance(d, int)),
        ):
            raise UsageError(
                f"--value gives {len(values)} numbers for input '{name}', which is {signature.input(name)}."
            )
    # A shape tensor with a fixed value is a pinned axis.
    pins = [
        f"{axis}={int(options.value[each.name][index % len(options.value[each.name])])}"
        for each in signature.inputs
        if each.name in options.value
        for index, axis in enumerate(each.values)
    ]
    asked = request.read(
        signature, options.min, options.opt, options.max, [*pins, *options.dim], options.profile
    )
    # A copy under test may have lost the very use that tells what an input is.
    roles = {n: r if r.kind != "other" else model.roles[n] for n, r in reference.roles.items()}
    usual = {name: own for name, own in options.value.items() if any(name in each for each in own_values)}
    settings = tuple(cases.of_values({**usual, **each}) for each in own_values) if any(own_values) else ()
    recipe = Recipe(asked.signature, roles, options.seed, options.range, options.value, settings=settings)
    prepared = with_graph(model, reference, asked, recipe)
    signature = prepared.request.signature
    if any(
        Tie(new, old) in signature.ties or Tie(old, new) in signature.ties for new, old in renamed.items()
    ):
        request.read(
            model.signature, options.min, options.opt, options.max, profiles=options.profile
        )  # Raises.
    if not options.inputs:
        prepared.request.envelope()
    if options.traffic:
        read_traffic(options.traffic, signature, Counter())
    return replace(prepared, renamed=renamed)


def with_graph(model: ModelInfo, reference: ModelInfo, asked: Request, recipe: Recipe) -> PreparedModel:
    """Reads what the reference's graph demands, and ties axes by it."""
    reading = demands.read(graph := skeleton.load(reference.path), recipe)
    masks = {
        str(each.dims[-1])
        for each in asked.signature.inputs
        if recipe.roles[each.name].kind in ("mask", "padding")
    }
    tied = demands.tied(asked, reading, masks)
    if empty := [
        axis for axis in tied.signature.axes if tied.low(axis) == 0 or axis in tied.signature.caches
    ]:
        reading = demands.read(graph, recipe, [*empty, *(tie.axis for tie in tied.signature.ties)])
    return PreparedModel(
        model, reference, tied, replace(recipe, signature=tied.signature), reading, asked.signature.axes
    )


def _check_same_interface(model: ModelInfo, reference: ModelInfo) -> None:
    inputs = [{each.name: len(each.dims) for each in one.signature.inputs} for one in (model, reference)]
    if inputs[0] != inputs[1]:
        raise UsageError(
            f"--reference-model takes other inputs ({', '.join(inputs[1])}) than the model ({', '.join(inputs[0])}), "
            "by name or by rank."
        )
    outputs = [sorted(each.name for each in one.outputs) for one in (model, reference)]
    if outputs[0] != outputs[1]:
        raise UsageError(
            f"--reference-model gives other outputs ({', '.join(outputs[1])}) than the model ({', '.join(outputs[0])})."
        )


def prepare(
    prepared: PreparedModel, options: Options, host: Host, folder: Path, notes: list[str]
) -> PreparedModel:
    """Applies --rewrite, loads --inputs, and takes the digests."""
    host.watch = Watch([*prepared.model.files, *prepared.reference.files, *options.build_files])
    digest = given = prepared.model.digest()
    own = prepared.model.files
    files = {str(each.absolute()): ids.of_files([each]) if own[1:] else given for each in own}
    original = digest if prepared.reference is prepared.model else prepared.reference.digest()
    try:
        if options.rewrite or prepared.renamed:
            prepared = _rewritten(
                prepared,
                options,
                host,
                folder / "models" / f"rewritten-{ids.of(digest, options.rewrite, prepared.renamed)}",
                notes,
            )
            digest = prepared.model.digest()
        if options.inputs:
            prepared = _with_samples(prepared, options, host, notes)
    except Failed as failed:
        raise UsageError(f"Could not prepare the model and its inputs. {failed}") from None
    recipe = prepared.recipe
    notes += _data_notes(recipe)
    runtimes = [version for name, version in environment().items() if name.startswith("onnxruntime")]
    return replace(
        prepared,
        digest=digest,
        given_digest=given,
        reference_digest=original,
        files=files,
        data_key=ids.of(METHOD, original, past_data.of(recipe), options.reference, runtimes),
    )


def _rewritten(
    prepared: PreparedModel, options: Options, host: Host, folder: Path, notes: list[str]
) -> PreparedModel:
    from shapesweep.graphs.rewrites import REWRITES

    for name in options.rewrite:
        if name not in REWRITES:
            raise unknown("rewrite", name, REWRITES)
    least = {
        axis: low
        for axis in prepared.request.signature.axes
        if (low := prepared.request.low(axis)) is not None
    }
    folders.drop_model(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with host.worker(Files)() as worker:
        changes = worker.service.rewrite(
            prepared.model.path, folder / "model.onnx", options.rewrite, list(prepared.renamed or ()), least
        )
    if prepared.renamed:
        names = text.joined([f"{new} (was {old})" for new, old in prepared.renamed.items()])
        notes.append(
            f"The shapes give one name two sizes, so these are axes of their own: {names}. TensorRT holds "
            f"dimensions of one name equal, so build {folder / 'model.onnx'}, where they are renamed."
        )
    elif not changes:
        notes.append(f"--rewrite {','.join(options.rewrite)} found nothing to change.")
        return prepared
    if changes:
        made = text.counted(len(changes), "change")
        notes.append(f"Swept {folder / 'model.onnx'} against the original: --rewrite made {made}.")
    model = info.read(folder / "model.onnx")
    signature = replace(prepared.request.signature, placeholders=model.signature.placeholders)
    return replace(
        prepared,
        model=model,
        unrewritten=prepared.model,
        request=replace(prepared.request, signature=signature),
    )


def _with_samples(prepared: PreparedModel, options: Options, host: Host, notes: list[str]) -> PreparedModel:
    with host.worker(Files)() as worker:
        pixels = Pixels(options.mean, options.std)
        samples, more = worker.service.samples(
            options.inputs, prepared.recipe, pixels, host.scratch / "samples"
        )
    if more:
        notes.append(f"Only the first {MAX_SAMPLES} samples of --inputs are used.")
    asked = prepared.request
    sizes = [asked.signature.read(each.shapes) for each in samples]
    largest = {
        axis: max(each[axis] for each in sizes if axis in each)
        for axis in asked.signature.axes
        if asked.high(axis) is None and any(axis in each for each in sizes)
    }
    if largest:
        notes.append(
            f"Assumed a maximum of {' '.join(f'{a}={n}' for a, n in largest.items())}, from the samples."
        )
        asked = replace(asked, maxes=tuple({**each, **largest} for each in asked.maxes or ({},)))
    box = asked.envelope().box
    if outside := sum(
        not box.holds(asked.signature.point({**asked.signature.sizes(box.max), **each})) for each in sizes
    ):
        notes.append(
            f"{outside} of the {len(samples)} samples lie outside the envelope, and are only used resized."
        )
    return replace(prepared, request=asked, recipe=replace(prepared.recipe, samples=samples))


def _data_notes(recipe: Recipe) -> list[str]:
    given = {*recipe.ranges, *recipe.values, *(name for sample in recipe.samples for name in sample.files)}
    guessed = [
        f"'{name}'" for name, role in recipe.roles.items() if role.kind == "other" and name not in given
    ]
    if not guessed:
        return []
    return [
        f"The graph implies no range for {text.joined(guessed)}, so 0 and 1 were used. See --range and --inputs."
    ]
