"""Runs an engine on the input that an application meant, to tell a fault in it from one around it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from shapesweep.backends.protocol import Precision, Task
from shapesweep.comparison import Application
from shapesweep.comparison.results import EngineCheck
from shapesweep.errors import ForeignEngine, MachineError, UsageError
from shapesweep.inputs.data import Recipe, Sample
from shapesweep.inputs.info import ModelInfo
from shapesweep.isolation.host import Host, cores
from shapesweep.isolation.workers import Failed, Worker
from shapesweep.judge import causes
from shapesweep.judge.gates import Gate
from shapesweep.measure import arithmetic, metrics
from shapesweep.measure.arithmetic import ARITHMETICS
from shapesweep.options import Options
from shapesweep.shapes.cases import SAMPLE
from shapesweep.shapes.profiles import Point, Profile
from shapesweep.store.sweeps import Yardstick
from shapesweep.store.trials import Measurement, Probe
from shapesweep.sweep import compilers, lanes
from shapesweep.sweep.services import Compiler, Files


@dataclass(frozen=True)
class Scene:
    """`application` has been fed, which left the input at `point` and the right outputs in `stored`."""

    host: Host
    options: Options
    model: ModelInfo
    application: Worker[Application]
    point: Point
    stored: Path

    def measure(self, precision: str) -> list[Measurement]:
        """The application's outputs, against the noise of a GPU's engine in this precision."""
        self.application.service.use(Yardstick(precision, arithmetic.usual(precision)))
        return self.application.service.measure()


def check_engine(scene: Scene, precision: str, engine: Path | None) -> EngineCheck:
    """Runs the given engine, or builds one pinned at the input's shape. What prevents that gives `not_run`."""
    host, options = scene.host, scene.options
    check = EngineCheck(options.backend[0], precision, engine is not None, "not_run")
    try:
        backend = lanes.find(host, options.backend, options.build, [])[0]
        check = replace(check, backend=backend.name)
        if obstacle := lanes.obstacle(host, backend, options.build):
            return replace(check, message=obstacle)
        with compilers.start(host, backend.name, Task(precision, options.build, cores())) as worker:
            file = engine or _build(scene, backend, precision, worker)
            try:
                worker.within(host.timeout).load(file)
            except MachineError:
                return replace(check, message=f"{backend.name} cannot load {file}")
            own = backend.capabilities.precisions.get(precision, Precision()).arithmetic
            return _run(scene, check, worker, Yardstick(precision, own or arithmetic.usual(precision)))
    except MachineError as error:
        return replace(check, message=str(error))
    except Failed as failed:
        said = causes.diagnose(failed.failure).message
        return replace(check, message=f"{check.backend} failed at stage '{failed.failure.stage}': {said}")


def _build(scene: Scene, backend: lanes.Available, precision: str, worker: Worker[Compiler]) -> Path:
    host, signature = scene.host, scene.model.signature
    planned, _ = lanes.plan(backend, [precision], scene.model, "", [])
    if not planned:
        raise MachineError(f"{backend.name} cannot build in {precision}")
    source, engine = scene.model.path, host.scratch / f"{precision}.engine"
    if planned[0].converted:
        source = host.scratch / planned[0].converted
        source.parent.mkdir(parents=True)
        files = scene.application.service.files()
        recipe = Recipe(signature, scene.model.roles, samples=(Sample(files, {}),))
        calibration = [(signature.sizes(scene.point), f"{SAMPLE}0")]
        with host.worker(Files)() as converter:
            converter.service.convert(
                scene.model.path,
                source,
                precision,
                recipe,
                calibration,
                (),
                ARITHMETICS[planned[0].arithmetic].convolutions,
            )
    ranges = signature.ranges(Profile(scene.point, scene.point, scene.point))
    compilers.take_to("build", worker.within(host.timeout), source, ranges, engine)
    return engine


def _run(scene: Scene, check: EngineCheck, worker: Worker[Compiler], yardstick: Yardstick) -> EngineCheck:
    host, gate = scene.host, Gate(scene.options.tolerances, check.precision)
    foreign = UsageError(
        f"--engine was not built from {scene.model.path.name}: its inputs or outputs have other names."
    )
    try:
        worker.within(host.timeout).probe(scene.stored)
        scene.application.service.use(yardstick)
        measured = worker.service.measure(scene.stored, yardstick, scene.options.atol)
        measured = tuple(scene.application.service.with_margins(measured))
        outputs = worker.within(host.timeout).infer(scene.application.service.feeds())
    except Failed as failed:
        found = causes.diagnose(failed.failure)
        # Running out of memory or time may be this machine's doing, and not the engine's.
        starved = found.cause == "out_of_memory" or failed.failure.how == "timeout"
        status = "not_run" if starved else gate.probe_status(Probe(scene.point, failure=failed.failure))
        return replace(check, status=status, message=found.message)
    except ForeignEngine:
        raise foreign from None
    if check.given and any(each.wrong_shape == "missing" for each in measured):
        raise foreign
    status = gate.probe_status(Probe(scene.point, measurements=measured))
    if status not in ("verified", "inaccurate"):
        return replace(
            check, message="the model's outputs at this input cannot tell a right engine from a wrong one"
        )
    judged = [each for each in measured if gate.limit(each.output) is not None]
    broken = any(map(metrics.broken, judged))
    return replace(
        check,
        status=status,
        message="it gives NaN, infinity or another shape" if broken else "",
        error=None if broken else max(each.error for each in judged),
        reproduces=scene.application.service.reproduces(outputs, gate),
    )
