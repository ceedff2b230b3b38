from typing import Annotated

import typer

from shapesweep.cli import output
from shapesweep.errors import unknown


def command(
    run: output.RunFolder,
    precision: output.Precision = None,
    backend: output.Backend = None,
    format: Annotated[
        str | None,
        typer.Option(help="trtexec, polygraphy, onnxruntime, torch-tensorrt, python, triton or json."),
    ] = None,
    command: Annotated[
        bool, typer.Option("--command", help="Print a whole command, or with --format python a whole script.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Print the safe profiles. With a format, stdout holds only what can be pasted."""
    from shapesweep.api.sweeps import safe_ranges
    from shapesweep.reporting import coverage, recipes, rules, snippets
    from shapesweep.shapes import text
    from shapesweep.store import shipments

    safe = safe_ranges(run)
    if remark := coverage.absence(safe):
        output.remark(remark)
    signature, targets = safe.signature, safe.select(precision, backend)
    usable = [target for target in targets if target.profiles and (precision or not target.unasked)]
    if json or format == "json":
        output.finish(snippets.as_data(signature, targets), bool(usable))
    if format is None and not command:
        lines = []
        for target in targets:
            share = "no safe profile"
            if target.profiles:
                share = f"{text.percent(target.coverage)} of the working shapes"
            lines.append(f"{target.precision} on {target.backend}: {share}")
            for each in target.profiles:
                state = "verified" if each.verified else "built, accuracy not checked"
                state += "".join(f", only with {own}" for own in (safe.fixed_flags, each.values) if own)
                lines.append(f"  {text.span_text(signature, *each.profile.box)} ({state})")
                lines.append(f"    {snippets.flags(signature, each.profile)}")
                if strength := coverage.strength(each):
                    lines.append(f"    {strength}")
            lines += [f"  {words}" for words in coverage.cautions(signature, target)]
        output.finish("\n".join([*lines, *rules.holes(safe, targets)]), bool(usable))
    # Profiles of several precisions in one list could be pasted with the wrong one.
    target = (usable or targets)[0]
    form, folder = format or "trtexec", run if run.is_dir() else run.parent
    if form not in recipes.FORMATS:
        raise unknown("format", form, recipes.FORMATS)
    for words in coverage.cautions(signature, target):
        output.remark(words)
    if not usable:
        output.remark("No profile is safe. `shapesweep show` says why.")
        output.finish("", ok=False)
    build = recipes.Build.of(safe, target, folder.absolute(), shipments.joined(folder, target))
    pasted = recipes.render(form, build, command)
    if len(targets) > 1:
        output.remark(
            f"For {target.precision} on {target.backend}. Choose another with --precision or --backend."
        )
    deleted = target.converted and not build.model.exists()
    gone = " It is gone, and the same sweep writes it again." if deleted else ""
    output.remark(f"The model that was tested in {target.precision} is {build.model}.{gone}")
    if not all(each.verified for each in target.profiles):
        output.remark("Built only: accuracy was not checked.")
    for place, each in enumerate(target.profiles):
        if values := ",".join(filter(None, (safe.fixed_flags, each.values))):
            output.remark(f"Profile {place} was checked only with {values}.")
    if len(build.engines) == len(target.profiles) > 1:
        output.remark("Each profile was built as an engine of its own. `shapesweep ship` tries them as one.")
    for words in (*rules.holes(safe, [target]), *recipes.caveats(form, build)):
        output.remark(words)
    output.finish(pasted)
