"""Gives a command its flags from the one list of options."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shapesweep.options import ABOUT

Command = Callable[..., None]
_EVERYDAY = ("max", "min", "opt", "precision", "inputs", "memory", "traffic", "out")
_PANELS = {
    "everyday": "Everyday",
    "shapes": "Shapes and grids",
    "data": "Data and judgement",
    "serving": "Serving",
    "budget": "Budgets and probing",
    "probing": "Budgets and probing",
    "build": "The builder",
    "local": "This machine",
}


def _panel(name: str) -> str:
    return _PANELS["everyday" if name in _EVERYDAY else ABOUT[name].kind]


def _all_flags() -> list[str]:
    """The options that have a flag, in the order of the help."""
    rest = [name for name, about in ABOUT.items() if about.help and name not in _EVERYDAY]
    return [*_EVERYDAY, *sorted(rest, key=lambda name: list(_PANELS.values()).index(_panel(name)))]


def with_options(*names: str) -> Callable[[Command], Command]:
    """Adds these options, or all, to a command. Its `**options` receives those that were given."""

    def parameter(name: str) -> inspect.Parameter:
        about, flag = ABOUT[name], f"--{name.replace('_', '-')}"
        option = typer.Option(
            *about.flags or [flag],
            help=about.help,
            metavar=about.metavar,
            show_default=False,
            rich_help_panel=None if names else _panel(name),
        )
        default = False if about.typed is bool else None
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[about.typed, option]
        )

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        added = names or _all_flags()

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            for name in added:
                if given[name] is False or given[name] in (None, [], ()):
                    del given[name]
            if "cache" in given:  # Its flag is --no-cache.
                given["cache"] = False
            command(**given)

        wrapper.__signature__ = inspect.Signature([*own, *map(parameter, added)])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {}
        return wrapper

    return decorate
