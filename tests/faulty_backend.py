"""A backend that runs ONNX Runtime, and spoils the outputs wherever the expression in FAULT is true.

The tests put this file among the adapters of a copy of the package. The expression may use:

- the first input `x`, and the profile's `least`, `opt` and `most` shapes of it;
- the `precision`, and `luck`, which is uniform, and never low at two calls in a row;
- the `kernels`, which with KERNELS set are "none" and "eager";
- the `operators`, and in `fused` those of the nodes whose result is no output;
- the names of all their `attributes`.
"""

import itertools
import json
import os
from dataclasses import replace
from pathlib import Path

import onnx

from shapesweep.backends.adapters.onnxruntime import OnnxRuntime, OnnxRuntimeEngine
from shapesweep.backends.protocol import Refusal

CALLS = itertools.count()


class Engine(OnnxRuntimeEngine):
    def __init__(self, model, task, known):
        super().__init__(model, task)
        self.known = {**known, "precision": task.precision}
        graph, chosen = onnx.load(model).graph, task.options.specialization
        shown = {each.name for each in graph.output}
        for node in reversed(graph.node):
            shown.update(
                node.input if node.op_type in ("Cast", "Identity") and node.output[0] in shown else ()
            )
        self.known["operators"] = {node.op_type for node in graph.node}
        self.known["attributes"] = {each.name for node in graph.node for each in node.attribute}
        self.known["fused"] = {node.op_type for node in graph.node if node.output[0] not in shown}
        self.kernels = (
            ([chosen] if chosen != "both" else ["none", "eager"]) if "KERNELS" in os.environ else [""]
        )
        self.is_model = b"Tanh" in model.read_bytes()  # Not the one that tests whether engines run at all.
        if self.is_model and known and eval(os.environ.get("LOAD_FAULT", "False"), dict(self.known)):
            raise Refusal("MyelinCheckException: CHECK(false) failed. No valid engine configs.")

    def infer(self, feeds):
        (outputs,) = super().infer(feeds).values()
        names = {
            **self.known,
            "x": next(iter(feeds.values())),
            "luck": (os.getpid() + next(CALLS)) * 0.618034 % 1,
        }
        results = {}
        for kernels in self.kernels:
            wrong = self.is_model and eval(os.environ["FAULT"], {**names, "kernels": kernels})
            factor = float(os.environ.get("FACTOR", "1.5")) if wrong else 1
            rows = json.loads(os.environ["ROWS"]) if wrong and "ROWS" in os.environ else ...
            results[kernels] = {name: array[rows] * factor for name, array in outputs.items()}
        return results


class Backend(OnnxRuntime):
    def capabilities(self):
        options, stateless = ("specialization",) * ("KERNELS" in os.environ), "STATEFUL" not in os.environ
        return replace(super().capabilities(), ignores_profiles=False, stateless=stateless, options=options)

    def build(self, network, ranges, engine):
        built, span = super().build(network, ranges, engine), next(iter(ranges.values()), None)
        engine.write_text(
            json.dumps(
                [
                    str(network.model),
                    {"opt": span and span.opt, "least": span and span.min, "most": span and span.max},
                ]
            )
        )
        return replace(built, standalone=True)

    def load(self, engine):
        model, known = json.loads(engine.read_text())
        return Engine(Path(model), self._task, known)


def backend(task):
    return Backend(task)
