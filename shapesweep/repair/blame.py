"""Shrinks a model while its failure persists, and says what part each remaining node plays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from shapesweep.isolation.workers import Failed
from shapesweep.planning import shrinking
from shapesweep.repair.services.branches import Edit
from shapesweep.repair.services.cutting import Node
from shapesweep.repair.session import RepairSession, Spent
from shapesweep.repair.terms import Overflow, Piece

_MOST_SPLITS = 8


@dataclass(frozen=True)
class Culprit:
    """`name` is the node's label in the user's model. `role` is `fails`, `overflows`, `makes` or `amplifies`.

    `inside` names the If or Loop whose body holds it.
    """

    name: str
    op: str
    role: str
    inside: str | None = None


@dataclass(frozen=True)
class Blame:
    """The smallest `piece` that was seen to fail, or None. `finished` is False if the budget ran out."""

    piece: Piece | None
    culprits: tuple[Culprit, ...]
    overflow: Overflow | None
    finished: bool


def locate(session: RepairSession) -> Blame:
    search = _Search(session)
    finished = True
    try:
        with session.budget():
            search.run()
            # A small probe may have failed only for what ran before it on the same engine.
            if search.best is None and session.move_to_largest():
                search.run()
    except Spent:
        finished = False
    except Exception:
        raise
    except BaseException as stop:  # An interrupt carries the best so far.
        vars(stop)["blame"] = search.best and Blame(search.best, search.culprits(), search.overflow, False)
        raise
    if search.best is None:
        return Blame(None, (), None, finished)
    return Blame(search.best, search.culprits(), search.overflow, finished)


class _Search:
    def __init__(self, session: RepairSession) -> None:
        self._session = session
        self._amplifiers: Sequence[str] = ()
        self._outlines: dict[tuple[Edit, ...], dict[str, Node]] = {}
        self._labels = session.labels  # Asked for now, as an interrupt ends the worker that knows them.
        self.best: Piece | None = None
        self.overflow: Overflow | None = None

    def _fails(self, piece: Piece) -> bool:
        if failed := self._session.symptom.shows_in(self._session.outcome(piece)):
            self.best = piece
        return failed

    def _outline(self, edits: tuple[Edit, ...] = ()) -> dict[str, Node]:
        if edits not in self._outlines:
            self._outlines[edits] = {node.name: node for node in self._session.cutter.outline(edits)}
        return self._outlines[edits]

    def run(self) -> None:
        session, outline = self._session, self._outline()
        whole = tuple(name for name, node in outline.items() if not node.incidental)
        # An overflow that spoils an output, or the node that the builder names, saves the search.
        hints = [each.region[:count] for each in session.overflows[:1] for count in (1, len(each.region))]
        hints += [(name,) for name, node in outline.items() if session.trial.node in (name, *node.inner)]
        makers = [name for name, node in outline.items() if session.symptom.output in node.outputs]
        above = shrinking.reached(makers, {name: node.parents for name, node in outline.items()})
        hints.append(tuple(name for name in whole if name in above))
        if not any(self._fails(Piece(nodes)) for nodes in (*hints, whole) if nodes):
            return
        self._shrink()
        while self._simplify():
            pass
        self._try_dependencies()
        if session.symptom.failure is None:
            self._tell_roles()

    def _shrink(self) -> None:
        assert self.best is not None
        edits, outline = self.best.edits, self._outline(self.best.edits)
        session, start, known = self._session, self.best.nodes, dict[shrinking.Items, bool]()
        ahead: set[shrinking.Items] = set()
        search = partial(
            shrinking.shrink, start, parents={name: node.parents for name, node in outline.items()}
        )

        def fails(nodes: shrinking.Items) -> bool:
            if nodes not in ahead:
                ahead.update(coming := shrinking.upcoming(search, known, session.width))
                session.outcomes([Piece(each, edits) for each in coming])
            known[nodes] = self._fails(Piece(nodes, edits))
            return known[nodes]

        search(fails)

    def _simplify(self) -> bool:
        """One pass over the bodies of If and Loop. True if any step kept the failure."""
        start, tried = self.best, set()
        while self.best and (
            edit := next((each for each in self._session.cutter.edits(self.best) if each not in tried), None)
        ):
            tried.add(edit)
            edits = (*self.best.edits, edit)
            before, after = self._outline(self.best.edits), self._outline(edits)
            new = {name for name, node in after.items() if name not in before and not node.incidental}
            nodes = tuple(name for name in after if name in new or name in self.best.nodes)
            if nodes and self._fails(Piece(nodes, edits)):
                self._shrink()
        return self.best != start

    def _dependencies(self) -> tuple[str, ...]:
        """The nodes that a cut adds to the best piece, as their outputs cannot be fed."""
        assert self.best is not None
        try:
            return tuple(name for name in self._session.cut(self.best).nodes if name not in self.best.nodes)
        except Failed:
            return ()

    def _try_dependencies(self) -> None:
        """The fault may lie in the shape arithmetic or the constants that came along."""
        assert self.best is not None
        outline = self._outline(self.best.edits)
        nodes = tuple(name for name in self._dependencies() if outline[name].op != "Constant")
        if nodes and self._fails(replace(self.best, nodes=nodes)):
            self._shrink()

    def _tell_roles(self) -> None:
        """A node only amplifies if the reference, given the engine's inputs to it, goes as wrong."""
        assert self.best is not None
        session, piece = self._session, self.best
        held = {*piece.nodes, *self._dependencies()}
        self.overflow = next((each for each in session.overflows if each.node in held), None)
        if self.overflow:
            return
        for split in range(len(piece.nodes) - 1, -1, -1)[:_MOST_SPLITS]:
            if not session.symptom.shows_in(
                session.carried(piece, replace(piece, nodes=piece.nodes[:split]))
            ):
                break
            self._amplifiers = piece.nodes[split:]

    def culprits(self) -> tuple[Culprit, ...]:
        assert self.best is not None
        labels, outline = self._labels, self._outline(self.best.edits)
        homes = {name: labels[node.name][0] for node in self._outline().values() for name in node.inner}
        names = [each for name in self.best.nodes for each in (name, *outline[name].inner) if each in labels]
        telling = [name for name in names if labels[name][1] not in ("Constant", "Identity")] or names
        origin = [self.overflow.node] if self.overflow else []

        def role(name: str) -> str:
            if origin:
                return "overflows" if name in origin else "amplifies"
            if self._session.symptom.failure:
                return "fails"
            return "amplifies" if name in self._amplifiers else "makes"

        return tuple(
            Culprit(*labels[name], role(name), homes.get(name)) for name in dict.fromkeys([*origin, *telling])
        )
