"""Serves requests on the model in this folder, behind the guard. It needs numpy and ONNX Runtime."""

from __future__ import annotations

import json
from pathlib import Path

import guard
import numpy as np
import onnxruntime

MANIFEST = json.loads(Path(__file__).with_name("manifest.json").read_bytes())
Arrays = dict[str, np.ndarray]


def decide(feeds: Arrays) -> guard.Decision:
    """Only you know how to pad your data and crop the results, so a shape that needs it is refused here."""
    decision = guard.check(feeds)
    if not decision:
        pad = f" Pad to: {decision.pad_to}." if decision.pad_to else ""
        split = f" Split into: {decision.split}." if decision.split else ""
        raise ValueError(f"{decision.verdict}: {decision.reason}.{pad}{split}")
    return decision


def zeros(shapes: dict[str, list[int]], values: dict[str, list[float]]) -> Arrays:
    """But for the `values` that a profile fixes. For a shape tensor, `shapes` holds its values."""
    return {
        each["name"]: np.reshape(shapes[each["name"]], each["shape"]).astype(each["dtype"])
        if each["holds_shape"]
        else np.resize(values.get(each["name"], 0), shapes[each["name"]]).astype(each["dtype"])
        for each in MANIFEST["inputs"]
    }


class Server:
    def __init__(self) -> None:
        guard.check_engine(file := Path(__file__).resolve().with_name("model.onnx"))
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def infer(self, feeds: Arrays) -> Arrays:
        decide(feeds)
        names = [each["name"] for each in MANIFEST["outputs"]]
        return dict(zip(names, self.session.run(names, feeds), strict=True))


def main() -> None:
    """Serves zeros, at a shape of the first profile."""
    profile = MANIFEST["engines"][0]["profiles"][0]
    feeds = zeros(profile["shapes"]["opt"], profile["values"])
    for name, array in Server().infer(feeds).items():
        print(name, array.shape, array.dtype)


if __name__ == "__main__":
    main()
