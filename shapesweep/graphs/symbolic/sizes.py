"""Integer expressions of a model's axes, in a normal form in which equal sizes mostly look equal.

A `Size` is a polynomial over atoms, and never a constant: those are plain integers. A truth is a size that is 0 or 1.
"""

from __future__ import annotations

import copy
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, reduce
from typing import TypeAlias

LARGEST = 2**31 - 1


class Atom:
    """An `axis`, a size that is `unknown`, or one of `//`, `min`, `max`, `broadcast`, `==0` and `>=0` on others."""

    def __init__(self, op: str, *args: Dim, name: str = "", low: int = 0, high: int = LARGEST) -> None:
        self.op, self.args, self.name, self.low, self.high = op, args, name, low, high
        digest = hashlib.sha1(repr((op, [key(each) for each in args])).encode()).hexdigest()[:16]
        self.key = f"{op}:{name}" if name else f"~{digest}"
        self.names: frozenset[str] = frozenset([name]) if op == "axis" else axes(*args)
        self.known: bool = op != "unknown" and known(*args)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


Term = tuple[Atom, ...]


class Size:
    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda item: _order(item[0]), reverse=True))
        self.key = tuple((tuple(atom.key for atom in term), n) for term, n in self.terms.items())
        self.low = self.high = 0
        for term, factor in terms.items():
            ends = [factor]
            for atom in term:
                ends = [end * each for end in (min(ends), max(ends)) for each in (atom.low, atom.high)]
            self.low, self.high = self.low + min(ends), self.high + max(ends)

    @cached_property
    def atom(self) -> Atom | None:
        """The atom, if this size is a single one with no factor and nothing added."""
        (term, factor), *more = self.terms.items()
        return term[0] if factor == len(term) == 1 and not more else None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.key == other.key

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        pairs = ((a + b, m * n) for a, m in self.terms.items() for b, n in terms(other).items())
        return _sum((tuple(sorted(term, key=lambda atom: atom.key)), n) for term, n in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Size


def _order(term: Term) -> tuple[int, list[str]]:
    return len(term), [atom.key for atom in reversed(term)]


def _sum(pairs: Iterable[tuple[Term, int]]) -> Dim:
    total: dict[Term, int] = {}
    for term, factor in pairs:
        total[term] = total.get(term, 0) + factor
    total = {term: factor for term, factor in total.items() if factor}
    return Size(total) if any(total) else total.get((), 0)


def of(atom: Atom) -> Dim:
    return atom.low if atom.low == atom.high else Size({(atom,): 1})


def axis(name: str, least: int = 0) -> Dim:
    return of(Atom("axis", name=name, low=least))


def terms(size: Dim) -> Mapping[Term, int]:
    if isinstance(size, Size):
        return size.terms
    return {(): size} if size else {}


def key(size: Dim) -> object:
    return size.key if isinstance(size, Size) else size


def low(size: Dim) -> int:
    return size.low if isinstance(size, Size) else size


def high(size: Dim) -> int:
    return size.high if isinstance(size, Size) else size


def atom_of(size: Dim, *ops: str) -> Atom | None:
    return size.atom if isinstance(size, Size) and size.atom and size.atom.op in ops else None


def axes(*sizes: Dim) -> frozenset[str]:
    return frozenset[str]().union(*(atom.names for each in sizes for term in terms(each) for atom in term))


def known(*sizes: Dim) -> bool:
    """Whether they follow from the axes alone."""
    return all(atom.known for each in sizes for term in terms(each) for atom in term)


def atoms(*sizes: Dim) -> Iterator[Atom]:
    """The atoms in these sizes at any depth, each once."""
    seen: set[Atom] = set()
    waiting = list(sizes)
    while waiting:
        for atom in (atom for term in terms(waiting.pop()) for atom in term if atom not in seen):
            seen.add(atom)
            waiting += atom.args
            yield atom


def assuming(size: Dim, least: int) -> Dim:
    """The same size, for use where it has been demanded to be this large."""
    if isinstance(size, Size) and size.low < least:
        size = copy.copy(size)
        size.low = least
    return size


def _exact_quotient(above: Dim, below: Dim) -> Dim | None:
    (lead, factor), quotient = next(iter(terms(below).items())), _sum([])
    while above != 0:
        term, number = next(iter(terms(above).items()))
        if number % factor or any(term.count(atom) < lead.count(atom) for atom in lead):
            return None
        rest = list(term)
        for atom in lead:
            rest.remove(atom)
        step = _sum([(tuple(rest), number // factor)])
        above, quotient = above - step * below, quotient + step
    return quotient


def cancelled(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Without the factors that all their terms share."""
    every = [*terms(a).items(), *terms(b).items()]
    if not every:
        return a, b
    common = list(every[0][0])
    for term, _ in every:
        common = [atom for n, atom in enumerate(common) if common[: n + 1].count(atom) <= term.count(atom)]
    factor = _sum([(tuple(common), math.gcd(*(n for _, n in every)))])
    return _exact_quotient(a, factor) or 0, _exact_quotient(b, factor) or 0


def divide(above: Dim, below: Dim) -> Dim:
    """Rounds down. A divisor that is not a constant counts as at least 1."""
    if below == 0:
        raise ZeroDivisionError
    if isinstance(below, int) and isinstance(above, int):
        return above // below
    if isinstance(below, int) and below < 0:
        return divide(-above, -below)
    if (exact := _exact_quotient(above, below)) is not None:
        return exact
    above, below = cancelled(above, below)
    if isinstance(below, Size):
        return of(Atom("//", above, below, low=min(low(above), 0), high=max(high(above), 0)))
    whole = _sum((term, n // below) for term, n in terms(above).items() if not term or n % below == 0)
    rest = above - whole * below
    if isinstance(rest, int):
        return whole
    offset = rest.terms.get((), 0)
    if (inner := atom_of(rest - offset, "//")) and isinstance(inner.args[1], int):
        return whole + divide(inner.args[0] + offset * inner.args[1], below * inner.args[1])
    if (shared := math.gcd(below, *(n for term, n in rest.terms.items() if term))) > 1:
        return whole + divide(divide(rest - offset, shared) + offset // shared, below // shared)
    return whole + of(Atom("//", rest, below, low=rest.low // below, high=rest.high // below))


def ceil_divide(above: Dim, below: Dim) -> Dim:
    return divide(above + below - 1, below)


def at_least(a: Dim, b: Dim) -> Dim:
    gap = a - b
    least = atom_of(b, "min")
    if low(gap) >= 0 or low(a) >= high(b) or (least and a in least.args):
        return 1
    return 0 if high(gap) < 0 or high(a) < low(b) else of(Atom(">=0", gap, high=1))


def equal(a: Dim, b: Dim) -> Dim:
    gap = a - b
    if isinstance(gap, int) or at_least(a, b) == 0 or at_least(b, a) == 0:
        return int(gap == 0)
    return of(Atom("==0", gap if next(iter(gap.terms.values())) > 0 else -gap, high=1))


def _extreme(op: str, pick: Callable[[int, int], int], a: Dim, b: Dim) -> Dim:
    for first, second in ((a, b), (b, a)):
        if at_least(first, second) == 1:
            return first if op == "max" else second
        if (inner := atom_of(first, op)) and second in inner.args:
            return first
    a, b = sorted((a, b), key=lambda each: repr(key(each)))
    return of(Atom(op, a, b, low=pick(low(a), low(b)), high=pick(high(a), high(b))))


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", max, a, b)


def choose(truth: Dim, yes: Dim, no: Dim) -> Dim:
    if isinstance(truth, int):
        return yes if truth else no
    return assuming(no + truth * (yes - no), min(low(yes), low(no)))


def stretched(size: Dim) -> list[Dim]:
    """Itself, and the sizes that were broadcast to make it."""
    inner = atom_of(size, "broadcast")
    return [size, *(part for each in inner.args for part in stretched(each))] if inner else [size]


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two broadcast to, given that they are equal or that one is 1."""
    for first, second in ((a, b), (b, a)):
        if second == 1 or second in stretched(first) or low(first) > 1:
            return first
    return of(Atom("broadcast", a, b, high=max(high(a), high(b))))


_MAKERS: dict[str, Callable[..., Dim]] = {
    "//": divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "==0": lambda gap: equal(gap, 0),
    ">=0": lambda gap: at_least(gap, 0),
}


def substitution(values: Mapping[str, Dim], strict: bool = False) -> Callable[[Dim], Dim]:
    """Puts these values for axes. If `strict`, sizes that are broadcast together are taken to be equal."""
    done: dict[Atom, Dim] = {}

    def rebuilt(atom: Atom) -> Dim:
        if atom not in done:
            if not atom.args:
                done[atom] = values.get(atom.name, of(atom))
            elif strict and atom.op == "broadcast":
                done[atom] = apply(atom.args[0])
            elif strict or atom.names & values.keys():
                done[atom] = _MAKERS[atom.op](*map(apply, atom.args))
            else:
                done[atom] = of(atom)
        return done[atom]

    def apply(size: Dim) -> Dim:
        return sum(product(map(rebuilt, term)) * n for term, n in terms(size).items())

    return apply


def product(sizes: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, sizes, 1)
