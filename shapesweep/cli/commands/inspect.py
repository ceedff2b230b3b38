import re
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
        lines.append(side.capitalize())
        alike: dict[object, list[dict[str, Any]]] = {}
        for each in found[side]:
            alike.setdefault((re.sub(r"\d+", "", each["name"]), each["dtype"], *each["shape"]), []).append(
                each
            )
        for each, *more in (part for own in alike.values() for part in ([own] if own[2:] else zip(own))):
            role = "" if each.get("role", "normal") in ("normal", "other") else f"  ({each['role']})"
            if more:
                role += f", and {len(more)} more like it"
            lines.append(
                f"  {each['name']}  {each['dtype']}  {' x '.join(map(str, each['shape'])) or 'scalar'}{role}"
            )
    lines.append(f"Axes: {', '.join(found['axes']) or 'none, as the model is static'}")
    if found["risky_operators"]:
        lines.append("Risky operators")
    lines += ["  {op} ({count}): {risk}".format(**each) for each in found["risky_operators"]]
    sizes = ", with your own sizes in place of these" if found["axes"] else ""
    output.finish("\n".join([*lines, *found["notes"], f"Start from this{sizes}:", f"  {found['command']}"]))
