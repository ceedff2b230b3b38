"""Sizes as steps that a guard can evaluate, and as text."""

from __future__ import annotations

from functools import reduce

from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.sizes import Atom, Dim
from shapesweep.shapes.rules import Step


class Program:
    """Each step is there once, so a size that recurs costs nothing more."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}
        self._atoms: dict[Atom, int] = {}

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def _step(self, *step: str | int) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def add(self, size: Dim) -> int:
        """Returns the number of the step that has its value."""
        plus, minus = (self._sum(each) for each in sides(size))
        if plus is None:
            plus = self._step("int", 0)
        return plus if minus is None else self._step("-", plus, minus)

    def _sum(self, size: Dim) -> int | None:
        parts = []
        for term, factor in sizes.terms(size).items():
            number = [self._step("int", factor)] if factor != 1 or not term else []
            parts.append(reduce(lambda a, b: self._step("*", a, b), [*number, *map(self._atom, term)]))
        return reduce(lambda a, b: self._step("+", a, b), parts) if parts else None

    def _atom(self, atom: Atom) -> int:
        if atom.op == "axis":
            return self._step("axis", atom.name)
        if atom not in self._atoms:
            args = sides(atom.args[0]) if atom.op.endswith("0") else atom.args
            self._atoms[atom] = self._step(atom.op.removesuffix("0"), *map(self.add, args))
        return self._atoms[atom]


def sides(size: Dim) -> tuple[Dim, Dim]:
    """What is added, and what is taken away."""
    plus = sum(sizes.product(map(sizes.of, term)) * n for term, n in sizes.terms(size).items() if n > 0)
    return plus, plus - size


def text(size: Dim) -> str:
    """In the arithmetic of --dim, where that has the means."""
    plus, minus = ([_term(*each) for each in _ordered(side)] for side in sides(size))
    return " - ".join([" + ".join(plus) or "0", *minus])


def _ordered(size: Dim) -> list[tuple[sizes.Term, int]]:
    return sorted(sizes.terms(size).items(), key=lambda item: (not item[0], _term(item[0], 1)))


def _term(term: sizes.Term, factor: int) -> str:
    number = [str(factor)] if factor != 1 or not term else []
    return " * ".join([*number, *sorted(map(_atom, term))])


def _atom(atom: Atom) -> str:
    if not atom.args:
        return atom.name
    if atom.op == "//":
        above, below = (
            text(each) if isinstance(each, int) or each.atom else f"({text(each)})" for each in atom.args
        )
        return f"({above} // {below})"
    if atom.op.endswith("0"):
        return f"({f' {atom.op[:-1]} '.join(map(text, sides(atom.args[0])))})"
    return f"{atom.op}({', '.join(map(text, atom.args))})"
