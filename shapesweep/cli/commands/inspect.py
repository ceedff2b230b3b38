import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from shapesweep.cli import output


def command(model: Annotated[Path, typer.Argument(help="An ONNX file.")], json: output.Json = False) -> None:
    """Print a model's inputs, axes, outputs and risky operators, and a command to start from."""
    import shapesweep

    found = shapesweep.inspect(model)
    if json:
        output.finish(found)
    lines = [f"{model}: opset {found['opset']}, {found['precision']}"]
    for side in ("inputs", "outputs"):
        lines += [side.capitalize(), *_tensor_lines(found[side])]
    lines.append(f"Axes: {', '.join(found['axes']) or 'none, as the model is static'}")
    if found["risky_operators"]:
        lines.append("Risky operators")
    lines += ["  {op} ({count}): {risk}".format(**each) for each in found["risky_operators"]]
    sizes = ", with your own sizes in place of these" if found["axes"] else ""
    output.finish("\n".join([*lines, *found["notes"], f"Start from this{sizes}:", f"  {found['command']}"]))


def _tensor_lines(tensors: list[dict[str, Any]]) -> Iterator[str]:
    """Three or more that differ only in the digits of their names, as a KV cache's do, share a line."""
    alike: dict[object, list[dict[str, Any]]] = {}
    for each in tensors:
        alike.setdefault((re.sub(r"\d+", "", each["name"]), each["dtype"], *each["shape"]), []).append(each)
    for group in alike.values():
        more = f", and {len(group) - 1} more like it" if len(group) > 2 else ""
        for each in group[:1] if more else group:
            role = "" if each.get("role", "normal") in ("normal", "other") else f"  ({each['role']})"
            shape = " x ".join(map(str, each["shape"])) or "scalar"
            yield f"  {each['name']}  {each['dtype']}  {shape}{role}{more}"
