"""What a model looks like, before any sweep."""

from __future__ import annotations

import shlex
from typing import Any

from shapesweep.inputs import info
from shapesweep.options import read
from shapesweep.shapes import text
from shapesweep.sweep import inspect_model

_MOST_TIES = 4


def inspect(model: read.PathLike) -> dict[str, Any]:
    """Inputs, axes, outputs, risky operators and a command to start from, at a shape that the model accepts."""
    model = read.path(model)
    found = info.read(model)
    look = inspect_model.look(found)
    signature = look.signature
    flag = text.template(signature, signature.sizes(look.largest)) if signature.axes else ""
    if signature.crowded:
        lows = (int(axis not in signature.caches) for axis in signature.axes)
        spans = zip(text.axis_names(signature), lows, look.largest, strict=True)
        flag = " ".join(f"--dim {shlex.quote(f'{axis}={low}..{high}')}" for axis, low, high in spans)
    labels = [f"{label} is {axis}" for axis, label in signature.labels.items() if label != axis]
    notes = [f"{text.joined(labels)}. --dim takes either name."] if labels else []
    if needs := [*[t for t in signature.ties if t.axis != t.expression][:_MOST_TIES], *look.rule]:
        notes.append(
            f"The model accepts only shapes where {text.labelled(signature, '; '.join(map(str, needs)))}."
        )
    if look.obstacle:
        notes.append(
            f"The reference cannot load the model, so only builds can be swept. It says: {look.obstacle}"
        )
    if not look.found:
        notes.append("No shape was found that the model accepts, so give your own.")
    if guessed := [f"'{name}'" for name, role in found.roles.items() if role.kind == "other"]:
        notes.append(f"The graph implies no range for {text.joined(guessed)}. Give --range or --inputs.")
    for name, axes in (signature.placeholders or {}).items():
        notes.append(f"{text.joined(axes)} are all named '{name}', so TensorRT forces them to be equal.")
    return {
        "model": str(model),
        "opset": found.opset,
        "precision": found.native or "fp32",
        "inputs": [
            {
                "name": t.name,
                "dtype": t.dtype,
                "shape": list(t.dims),
                "role": found.roles[t.name].kind,
                "values": list(t.values),
            }
            for t in signature.inputs
        ],
        "axes": list(signature.all_axes),
        "outputs": [
            {"name": t.name, "dtype": t.dtype, "shape": [dim if dim != "" else "?" for dim in t.dims]}
            for t in found.outputs
        ],
        "risky_operators": [
            {"op": op, "count": count, "risk": risk} for (op, risk), count in look.risks.items()
        ],
        "notes": notes,
        "command": f"shapesweep run {shlex.quote(str(model))} {flag}".strip(),
    }
