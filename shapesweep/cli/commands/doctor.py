from typing import Annotated, Any

import typer

from shapesweep.cli import output


def command(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also run models with known answers on your TensorRT.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Try each backend, the GPU and the reference, and say how to mend what does not work."""
    import shapesweep

    if self_test:
        output.remark("Running the self-test, which can take a few minutes.")
    found = shapesweep.doctor(self_test)
    ok = not (self_test and found["self_test"]["failed"])
    if json:
        output.finish(found, ok)
    lines = [*found["problems"], f"GPU: {found['gpu'] or 'none'}"]
    for each in found["backends"]:
        state = "builds only" if each["builds"] else "not available"
        if each["runs"]:
            state = "builds and runs"
        lines.append(f"{each['name']} {each['version'] or ''}".strip() + f": {state}")
        if each["problem"]:
            lines += [f"  {each['problem']}", *_mend(each["remedy"])]
    reference = found["reference"]
    lines.append(f"Reference on the CPU: {'works' if reference['cpu'] else 'does not work'}")
    lines.append(f"Reference on CUDA: {'works' if reference['cuda'] else reference['cuda_problem']}")
    lines += _mend(reference["cuda_remedy"])
    if self_test:
        lines += _table(found["self_test"], found["environment"])
    output.finish("\n".join(lines), ok)


def _mend(remedy: str | None) -> list[str]:
    return [f"  To mend: {remedy}"] if remedy else []


def _table(test: dict[str, Any], environment: dict[str, str]) -> list[str]:
    """Markdown, to be pasted into a bug report."""
    checks = test["checks"]
    subject = " ".join(filter(None, map(test.get, ("backend", "version"))))
    about = [subject, test.get("gpu"), test.get("driver"), *(f"{k} {v}" for k, v in environment.items())]
    rows = [
        f"| {each['check']:20} | {each['result']:7} | {each['seconds']:7.1f} | {each['detail'].replace('|', '/')} |"
        for each in checks
    ]
    results = [each["result"] for each in checks]
    counts = ", ".join(f"{results.count(each)} {each}" for each in dict.fromkeys(results))
    why = f" No engine ran, so this is not a pass: {test['cannot_run']}." if test.get("cannot_run") else ""
    head = [f"| {'Check':20} | Result  | Seconds | Detail |", f"|{'-' * 22}|---------|--------:|--------|"]
    return ["", f"Self-test: {', '.join(filter(None, about))}", "", *head, *rows, "", f"{counts}.{why}"]
