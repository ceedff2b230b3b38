"""Small models with known answers, through each path of the TensorRT adapter, side by side."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from shapesweep.api.sweeps import load
from shapesweep.backends.protocol import BuildOptions, Task
from shapesweep.errors import ShapesweepError, UsageError
from shapesweep.gallery import entries, models
from shapesweep.gallery.net import Net
from shapesweep.isolation import memory
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Failed, Stopped, Worker
from shapesweep.judge import causes
from shapesweep.shapes.profiles import InputRange
from shapesweep.sweep import compilers, lanes
from shapesweep.sweep.services import Compiler

PASS, FAIL, NOT_RUN, SKIPPED = "pass", "FAIL", "not run", "skipped"
Outcome = tuple[str, str]  # One of those four, and a detail.
_Check = Callable[["_Bench"], Outcome]

_MEMORY_EACH = 2 * 2**30
_ROWS = [{"x": InputRange((1, 8), (2, 8), (4, 8))}, {"x": InputRange((5, 8), (8, 8), (16, 8))}]
_IMAGES = {"x": InputRange((1, 16, 16, 16), (2, 16, 16, 16), (2, 16, 16, 16))}


def _small(shape: list[Any], body: Callable[[Net, str], str], dtype: int | None = None) -> ModelProto:
    g = Net()
    g.output(body(g, g.input("x", shape)), len(shape), dtype=dtype)
    return g.model()


def _resize(g: Net, x: str) -> str:
    size = g.input("size", [1], TensorProto.INT64)
    return g.Resize(g.conv(x, 4, 1), "", "", g.pack(g.dim(x, 0), 1, size, size), mode="linear")


_RELU = _small(["n", 8], lambda g, x: g.Relu(x))
_CONV = _small(["n", 16, 16, 16], lambda g, x: g.conv(g.Relu(g.conv(x, 16, 16)), 16, 16))
_DENSE = _small(["n", 64], lambda g, x: g.dense(g.Relu(g.dense(x, 64, 64)), 64, 64))
_RESIZE = _small(["n", 4, 16, 16], _resize)
_NON_ZERO = _small(["n", 64], lambda g, x: g.NonZero(g.Greater(x, g.const(0))), TensorProto.INT64)
_UNKNOWN = _small(["n", 8], lambda g, x: g.NoSuchOperator(x))


def _with_other_weights() -> ModelProto:
    model = ModelProto.FromString(_CONV.SerializeToString())
    weights = model.graph.initializer[0]
    weights.raw_data = (-onnx.numpy_helper.to_array(weights)).tobytes()
    return model


def _with_int8_input() -> ModelProto:
    g = Net()
    g.output(g.DequantizeLinear(g.input("x", ["n", 16, 16, 16], TensorProto.INT8), g.const(0.1)), 4)
    return g.model()


def _entry(model: ModelProto, **options: Any) -> entries.Entry:
    return entries.Entry("model", "", "", lambda: model, options)


@dataclass(frozen=True)
class _Bench:
    """Each method is a check, which works in `folder`. One that cannot run an engine never passes."""

    host: Host
    backend: str
    runs: bool
    folder: Path

    def sweep(self, entry: entries.Entry, planted: bool = False, may_lack: bool = False) -> Outcome:
        """As a user would run it. With `may_lack`, a model that this TensorRT refuses is no fault."""
        given = {"precision": "fp32", "grid": "exact", "probes": 2, "jobs": 2, "timeout": self.host.timeout}
        entry = replace(entry, options={**given, **entry.options, "backend": self.backend})
        for name, content in entry.files(planted).items():
            (self.folder / name).write_bytes(content)
        code, said = self._command("run", "--spec", f"{entry.stem(planted)}.toml", "--out", "run")
        if code not in (0, 1):
            return FAIL, f"exit {code}: {said}"
        sweep = load(self.folder / "run")
        trial = sweep.trials.iloc[0]
        if may_lack and trial.status == "build_failed":
            return SKIPPED, trial.message
        verdict = "inaccurate" if planted else "verified"
        if trial.status != (verdict if self.runs else "built"):
            message = trial.message if isinstance(trial.message, str) else ""
            return FAIL, f"{trial.status}: {message}" if message else trial.status
        if not self.runs:
            return NOT_RUN, "built"
        detail = f"{trial.status}, error {trial.worst_error:.1e}"
        if not entry.options.get("latency"):
            return PASS, detail
        latency = sweep.probes.latency_ms.dropna()
        return (PASS, f"{detail}, {latency.max():.3f} ms") if len(latency) else (FAIL, f"{detail}, not timed")

    def verify(
        self, setting: str = "", model: ModelProto = _CONV, expect: int | str = 0, header: bytes = b""
    ) -> Outcome:
        """`verify` of an engine built from `model`, with this line in a builder script, against `_CONV`.

        `expect` is its exit code, or a word of its refusal. If that is a flag, it must then pass with it.
        """
        script, engine = self.folder / "script.py", self.folder / "engine"
        script.write_text(
            f"import {self.backend.replace('-', '_')} as trt\ndef configure(network, config): {setting or 'pass'}"
        )
        try:
            with self._parsed(model, options=BuildOptions(builder_script=str(script))) as worker:
                worker.service.build(_IMAGES, engine)
        except (Failed, UsageError) as error:
            if (model is _CONV and not setting) or (isinstance(error, Failed) and error.fatal):
                raise
            return SKIPPED, f"this TensorRT builds no such engine: {causes.tidy(str(error))}"
        if not self.runs:
            return NOT_RUN, "built"
        engine.write_bytes(header + engine.read_bytes())
        onnx.save(_CONV, self.folder / "model.onnx")
        words = ["verify", "model.onnx", "engine", "--backend", self.backend, "--probes", "2", "--jobs", "2"]
        code, said = self._command(*words)
        if isinstance(expect, str) and expect.startswith("--"):
            if code == 0:
                return SKIPPED, f"this TensorRT's engine needs no {expect}"
            if expect in said:
                (code, said), expect = self._command(*words, expect), 0
        right = code == 2 and expect in said if isinstance(expect, str) else code == expect
        if not right:
            return FAIL, f"exit {code}: {said}"
        return PASS, ("verified", "not verified", "refused by name")[code]

    def example(self) -> Outcome:
        """`ship`, and the server that it writes."""
        if (swept := self.sweep(_entry(_CONV, max="4x16x16x16")))[0] != PASS:
            return swept
        code, said = self._command("ship", "run", "--out", "served")
        if not code:
            code, said = self._python("served/example.py")
        return (FAIL, f"exit {code}: {said}") if code else (PASS, "served a request")

    def _command(self, *words: str) -> tuple[int, str]:
        return self._python("-m", "shapesweep", *words)

    def _python(self, *words: str) -> tuple[int, str]:
        """The exit code and the last words. A process of its own can be ended at any moment."""
        path = os.pathsep.join(map(os.path.abspath, [*sys.path, str(Path(__file__).parents[2])]))
        command, environment = [sys.executable, *words], {**os.environ, "PYTHONPATH": path}
        pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.folder, env=environment, **pipes) as process:
            while not self.host.launcher.stopped.is_set():
                with suppress(subprocess.TimeoutExpired):
                    said = process.communicate(timeout=0.2)[1].decode(errors="replace")
                    return process.returncode, "".join(said.strip().splitlines()[-1:])
            process.kill()
        raise Stopped

    def _parsed(self, model: ModelProto, **task: Any) -> Worker[Compiler]:
        onnx.save(model, self.folder / "model.onnx")
        worker = compilers.start(self.host, self.backend, Task("fp32", **task), self.folder / "log")
        try:
            worker.service.parse(self.folder / "model.onnx")
        except BaseException:
            worker.close()
            raise
        return worker

    def profiles(self) -> Outcome:
        engine = self.folder / "engine"
        with self._parsed(_RELU) as worker:
            worker.service.build_joint(_ROWS, engine)
            if not self.runs:
                return NOT_RUN, "built"
            if (found := list(worker.service.contents(engine).profiles)) != _ROWS:
                return FAIL, f"the engine reports {found}"
            worker.service.load(engine)
            for profile, context, rows in ((0, 0, 3), (1, 0, 9), (1, 1, 9), (0, 1, 3)):
                worker.service.use(profile, context)
                if not _relu_is_right(worker.service, rows):
                    return FAIL, f"wrong in profile {profile} on context {context}"
            worker.service.release()
        return PASS, "2 profiles, each on 2 contexts"

    def profile_values(self) -> Outcome:
        engine = self.folder / "engine"
        images = InputRange((1, 4, 16, 16), (2, 4, 16, 16), (4, 4, 16, 16))
        ranges = {"x": images, "size": InputRange((8,), (16,), (32,), holds_values=True)}
        with self._parsed(_RESIZE) as worker:
            worker.service.build_joint([ranges], engine)
            if not self.runs:
                return NOT_RUN, "built"
            found = worker.service.contents(engine).profiles
        return (PASS, "read back") if found == (ranges,) else (FAIL, f"the engine reports {found}")

    def cache(self) -> Outcome:
        engine, cache = self.folder / "engine", self.folder / "cache"
        cache.mkdir()
        for turn in ("writing", "reading"):
            with self._parsed(_RELU, cache=cache) as worker:
                worker.service.build(_ROWS[0], engine)
                if not self.runs:
                    return NOT_RUN, "built"
                worker.service.load(engine)
                if not _relu_is_right(worker.service, 3):
                    return FAIL, f"wrong when {turn} the cache"
                worker.service.release()
        size = sum(each.stat().st_size for each in cache.iterdir())
        return PASS if size else FAIL, f"{size} bytes shared"

    def shape_check(self) -> Outcome:
        with self._parsed(models.deconv_residual()) as worker:
            worker.service.check_shapes(_square(32))
            return self._refused(lambda: worker.service.check_shapes(_square(33)))

    def failing_build(self) -> Outcome:
        with self._parsed(models.deconv_residual()) as worker:
            return self._refused(lambda: worker.service.build(_square(33), self.folder / "engine"))

    def failing_parse(self) -> Outcome:
        return self._refused(lambda: self._parsed(_UNKNOWN).close())

    def _refused(self, call: Callable[[], object]) -> Outcome:
        try:
            call()
        except Failed as failed:
            found = causes.diagnose(failed.failure)
            if failed.failure.how != "refused":
                return FAIL, f"{found.cause}: {found.message}"
            return PASS if self.runs else NOT_RUN, f"refused, as it must be ({found.cause})"
        return FAIL, "accepted, and it must be refused"


def _square(size: int) -> Mapping[str, InputRange]:
    """The residual model takes even sizes only."""
    shape = (1, 3, size, size)
    return {"input": InputRange(shape, shape, shape)}


def _relu_is_right(compiler: Compiler, rows: int) -> bool:
    x = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8) - 10
    return np.array_equal(compiler.infer({"x": x})["y"], np.maximum(x, 0))


def _checks(backend: lanes.Available) -> dict[str, _Check]:
    def swept(entry: entries.Entry, **how: bool) -> _Check:
        return lambda bench: bench.sweep(entry, **how)

    def precision(name: str) -> _Check:
        if not (support := backend.capabilities.precisions[name]).typing:
            return lambda _: (SKIPPED, support.note)
        model, most = (_DENSE, "16x64") if name in ("int8", "fp8") else (_CONV, "4x16x16x16")
        return swept(_entry(model, max=most, precision=name))

    def flagged(*names: str, **how: Any) -> _Check:
        setting = "; ".join(f"config.set_flag(trt.BuilderFlag.{name})" for name in names)
        return partial(_Bench.verify, setting=setting, **how)

    hwc = "network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC)"
    timed = replace(entries.find("clip"), options={"max": "2x3x224x224", "latency": True})
    faulty = replace(entries.find("deconv-padding"), options={"min": "1x16x5x5", "max": "1x16x5x5"})
    return {
        **{name: precision(name) for name in backend.capabilities.precisions},
        "timing": swept(timed),
        "shape tensor": swept(_entry(_RESIZE, min="x:1x4x16x16,size:8", max="x:2x4x16x16,size:32")),
        "output sized by data": swept(_entry(_NON_ZERO, max="4x64"), may_lack=backend.name != "tensorrt"),
        "planted fault": swept(faulty, planted=True),
        "several profiles": _Bench.profiles,
        "profile of values": _Bench.profile_values,
        "cache": _Bench.cache,
        "shape check": _Bench.shape_check,
        "failing build": _Bench.failing_build,
        "failing parse": _Bench.failing_parse,
        "shipped example": _Bench.example,
        "Ultralytics header": partial(_Bench.verify, header=b'\x0e\0\0\0{"stride": 32}'),
        "stripped weights": flagged("STRIP_PLAN", "REFIT_IDENTICAL"),
        "other weights": flagged("REFIT", model=_with_other_weights(), expect=1),
        "host code": flagged("VERSION_COMPATIBLE", expect="--allow-host-code"),
        "HWC input": partial(_Bench.verify, setting=hwc, expect="format HWC"),
        "int8 input": partial(_Bench.verify, model=_with_int8_input(), expect="in int8"),
    }


def run(host: Host) -> dict[str, Any]:
    """On the TensorRT that a sweep would take. Raises MachineError if there is none."""
    (backend,) = lanes.find(host, ["auto"], BuildOptions(), [])
    can, checks = backend.capabilities, _checks(backend)

    def row(index: int, name: str) -> dict[str, Any]:
        folder, begun = host.scratch / f"check-{index}", time.monotonic()
        folder.mkdir()
        try:
            result, detail = checks[name](_Bench(host, backend.name, not can.cannot_run, folder))
        except Failed as failed:
            result, detail = FAIL, f"{failed.failure.stage}: {causes.diagnose(failed.failure).message}"
        except ShapesweepError as error:
            result, detail = FAIL, str(error)
        seconds = round(time.monotonic() - begun, 1)
        return {"check": name, "result": result, "seconds": seconds, "detail": " ".join(detail.split())}

    with ThreadPoolExecutor(max(min(host.cpus, memory.available() // _MEMORY_EACH), 1)) as pool:
        rows = list(pool.map(row, range(len(checks)), checks))
    return {
        "backend": backend.name,
        "version": can.version,
        "gpu": can.gpu or None,
        "driver": can.driver or None,
        "cannot_run": can.cannot_run or None,
        "failed": sum(each["result"] == FAIL for each in rows),
        "checks": rows,
    }
