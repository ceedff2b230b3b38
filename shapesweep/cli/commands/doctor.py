from shapesweep.cli import output


def command(json: output.Json = False) -> None:
    """Try each backend, the GPU and the reference, and say how to mend what does not work."""
    import shapesweep

    found = shapesweep.doctor()
    if json:
        output.finish(found)
    lines = [f"GPU: {found['gpu'] or 'none'}"]
    for each in found["backends"]:
        state = "builds and runs" if each["runs"] else "builds only" if each["builds"] else "not available"
        lines.append(f"{each['name']} {each['version'] or ''}".strip() + f": {state}")
        lines += [f"  {each['problem']}"] * bool(each["problem"]) + [f"  To mend: {each['remedy']}"] * bool(
            each["remedy"]
        )
    reference = found["reference"]
    lines.append(f"Reference on the CPU: {'works' if reference['cpu'] else 'does not work'}")
    lines.append(f"Reference on CUDA: {'works' if reference['cuda'] else reference['cuda_problem']}")
    output.finish("\n".join(lines + found["problems"]))
