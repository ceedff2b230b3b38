"""A backend whose contexts remember their calls. MEMORY_FAULT says what they then get wrong.

The tests put this file among the adapters of a copy of the package. It runs ONNX Runtime on an image input `x`.
"""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

from shapesweep.backends.adapters.onnxruntime import OnnxRuntime, OnnxRuntimeEngine
from shapesweep.backends.protocol import Contents


def tiny(shape):
    return shape[0] == 1 and max(shape[2:]) < 16


def once(now):
    marker = Path(os.environ["MEMORY_MARKER"])
    due = now and not marker.exists()
    if due:
        marker.touch()
    return due


def but_the_third():
    with open(os.environ["MEMORY_MARKER"], "ab") as tally:
        tally.write(b".")
        return tally.tell() != 3


FAULTS = {
    "none": lambda shapes: False,
    "tiny first": lambda shapes: tiny(shapes[0]) and not tiny(shapes[-1]),
    "low first": lambda shapes: shapes[0][2] < 16 and len(shapes) > 1,
    "cold": lambda shapes: len(shapes) == 1 and tiny(shapes[0]),
    "same twice": lambda shapes: len(shapes) > 1 and shapes[-1] == shapes[-2],
    "once": lambda shapes: once(len(shapes) == 3),
    "tiny first, once itself": lambda shapes: tiny(shapes[0]) and (not tiny(shapes[-1]) or once(True)),
    "tiny first, mostly": lambda shapes: tiny(shapes[0]) and not tiny(shapes[-1]) and but_the_third(),
    "cold once": lambda shapes: once(tiny(shapes[0])),
    "next to tiny": lambda shapes: (
        ((shapes[0][0] <= 3 and max(shapes[0][2:]) < 16) or shapes[0] == (3, 3, 16, 16))
        and max(shapes[-1][2:]) > 16
    ),
    "large": lambda shapes: max(shapes[-1][2:]) > 64,
    "pinned": lambda shapes: shapes[-1][0] > 1,  # Only on engines for the smallest images.
}


class Engine(OnnxRuntimeEngine):
    def __init__(self, model, task, pinned):
        super().__init__(model, task)
        self.shapes, fault = [], os.environ["MEMORY_FAULT"]
        self.is_wrong = FAULTS["none" if fault == "pinned" and not pinned else fault]

    def use(self, profile, context):
        self.alive = getattr(self, "alive", {0: self.shapes})
        self.shapes = self.alive.setdefault(context, [])

    def infer(self, feeds):
        self.shapes.append(next(iter(feeds.values())).shape)
        (outputs,) = super().infer(feeds).values()
        convolves = b"Conv" in self.model.read_bytes()
        factor = 1.1 if convolves and self.is_wrong(self.shapes) else 1
        return {"": {name: array * factor for name, array in outputs.items()}}

    def close(self):
        if os.environ.get("CRASH_IN") == "close" and (4, 3, 64, 64) in self.shapes:
            os.kill(os.getpid(), signal.SIGSEGV)
        super().close()

    def time(self, feeds, repeats):
        rarely = os.environ.get("CRASH_IN") == "time at batch 2 or 3" and 1 < len(feeds["x"]) < 4
        if rarely or os.environ.get("CRASH_IN") == "time":
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().time(feeds, repeats)


class Backend(OnnxRuntime):
    def capabilities(self):
        crashes = "CRASH_IN" in os.environ  # Then one context takes every call, and is timed too.
        return replace(super().capabilities(), stateless=crashes, caches=crashes, joins_profiles=True)

    def build_joint(self, network, profiles, engine):
        return self.build(network, profiles[0], engine)

    def contents(self, engine):
        return Contents({}, {}, ())

    def build(self, network, ranges, engine):
        built = super().build(network, ranges, engine)
        pinned = any(each.max[2:] == (8, 8) for each in ranges.values())
        engine.write_text(json.dumps([str(network.model), pinned]))
        return built

    def load(self, engine):
        model, pinned = json.loads(engine.read_text())
        return Engine(Path(model), self._task, pinned)


def backend(task):
    return Backend(task)
