"""The command line. Each module of `commands/` is one command, and imports the rest only when it runs."""

from __future__ import annotations

import gc
import importlib
import re
import signal
import sys
import traceback
from typing import Annotated

import typer

from shapesweep import __version__
from shapesweep.cli import output
from shapesweep.cli.grouping import GroupedOptions
from shapesweep.cli.profile_groups import grouped
from shapesweep.errors import ShapesweepError, UsageError

# The modules of `commands/`, in the order of the help.
_COMMANDS = (
    "run",
    "inspect",
    "show",
    "ranges",
    "check",
    "ship",
    "verify",
    "explain",
    "fix",
    "compare",
    "diff",
    "doctor",
    "demo",
)
# A scheduler's SIGTERM saves results just as Ctrl-C does, and so does SIGINT in a background job.
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_SHAPE_FLAG = re.compile(r"--(shape|(trt-)?(min|opt|max)(-shapes|Shapes)?)(=.*)?", re.DOTALL)
_MORE_SHAPE = re.compile(
    r"(?!-).*:\s*([\[(].*|[0-9][0-9xX\u00d7,]*|scalar)|[\[(0-9][0-9xX\u00d7, \])]*|[xX\u00d7]", re.DOTALL
)

app = typer.Typer(
    help="Find the TensorRT optimization profiles and precisions that are safe for an ONNX model.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"shapesweep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


for _name in _COMMANDS:
    app.command(_name, cls=GroupedOptions)(importlib.import_module(f"{__name__}.commands.{_name}").command)


def gathered(arguments: list[str]) -> list[str]:
    """Lets a shape option take several words, as Polygraphy's do, or as a shell splits `[8, 3, 64, 64]`."""
    result: list[str] = []
    flag, has_value = "", False
    for word in arguments:
        if found := _SHAPE_FLAG.fullmatch(word):
            flag, has_value = f"--{found[1]}", bool(found[5])
        elif flag and not has_value:
            has_value = True
        elif flag and _MORE_SHAPE.fullmatch(word):
            left_open = re.search(r"[,\[(xX\u00d7]$", result[-1])
            continues = word[0] in "])xX\u00d7" and ":" not in word
            if flag != "--shape" or left_open or continues:
                result[-1] += f" {word}"
                continue
            result.append(flag)
        else:
            flag = ""
        result.append(word)
    return result


def _refuse_precision_flags(arguments: list[str]) -> None:
    if flags := [word for word in arguments if word in ("--fp16", "--bf16", "--int8", "--fp8")]:
        weak = " On TensorRT 8 and 10, fp16-weak builds as trtexec --fp16 does." if "--fp16" in flags else ""
        names = ",".join(flag[2:] for flag in flags)
        raise UsageError(f"In place of trtexec's {' '.join(flags)}, give --precision {names}.{weak}")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for each in _INTERRUPTS:
        signal.signal(each, output.interrupt)
    gc.set_threshold(100_000)  # A large journal is millions of objects, and none of them is garbage.
    as_json = "--json" in arguments
    try:
        _refuse_precision_flags(arguments)
        app(grouped(gathered(arguments)), prog_name="shapesweep")
    except ShapesweepError as error:
        output.fail(str(error), error.exit_code, as_json)
    except output.Interrupted:
        saved = (
            " Any results so far are saved, and the same command resumes." if arguments[:1] == ["run"] else ""
        )
        output.fail(f"Interrupted.{saved}", 130, as_json)
    except SystemExit as ending:
        # typer has refused the command line, and said so on stderr alone.
        if as_json and ending.code == 2 and (said := getattr(ending.__context__, "format_message", None)):
            output.error_document(said(), 2)
        raise
    except Exception as error:
        # An import can turn the interrupt into another error. `output.interrupt` has then reset its handler.
        if signal.SIG_DFL in map(signal.getsignal, _INTERRUPTS):
            output.fail("Interrupted.", 130, as_json)
        # Python's own exit code, 1, would read as "done, and the answer is no".
        traceback.print_exc()
        output.fail(f"shapesweep could not go on: {type(error).__name__}: {error}", 3, as_json)
