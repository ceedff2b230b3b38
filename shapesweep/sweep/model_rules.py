"""Settles which shapes the model accepts: the graph says it, the reference audits that, and sampling does the rest."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shapesweep.graphs.symbolic import sizes
from shapesweep.graphs.symbolic.tensors import Demand
from shapesweep.judge.gates import Gate
from shapesweep.rules import demands, graph_rules
from shapesweep.rules.learning import Learner
from shapesweep.shapes import rules, text
from shapesweep.shapes.axes import Signature, Tie
from shapesweep.shapes.profiles import Box, Point, moved
from shapesweep.shapes.request import Request
from shapesweep.shapes.rules import Condition, Rule
from shapesweep.shapes.space import Space
from shapesweep.store.sweeps import Tolerances
from shapesweep.store.trials import Acceptance
from shapesweep.sweep.preparation import PreparedModel
from shapesweep.sweep.references import References

_KEEPS_BATCH = "{} rows to be the batch of {}"
_SCAN_SECONDS = 10
_UNEQUAL = (67, 71, 73, 79, 83, 89)  # None is the sum of two others.


@dataclass(frozen=True)
class ModelRules:
    """Without a rule, `obstacle` says why the reference could not load the model.

    `strict` leaves out the sizes that run only by broadcasting a 1. `sampled` says why sampling was needed.
    """

    signature: Signature
    rule: Rule | None = None
    obstacle: str = ""
    notes: tuple[str, ...] = ()
    flag_rules: Mapping[str, Rule] | None = None
    strict: tuple[Condition, ...] = ()
    sampled: str = ""


def answers(rule: Rule | None) -> dict[Point, bool | None]:
    return {**dict.fromkeys(rule.accepted, True), **dict.fromkeys(rule.rejected, False)} if rule else {}


class Oracle:
    """The reference's word on shapes. The outputs in `batched` must have a row for each row of the batch."""

    def __init__(self, references: References, signature: Signature, batched: Sequence[str] = ()) -> None:
        self._references, self.signature, self.batched = references, signature, set(batched)
        self.flags_matter = False
        self.refusals: dict[tuple[int, ...], str] = {}
        self.contradictions: dict[str, str] = {}

    def __call__(self, points: Sequence[Point], flags: str | None = None) -> list[bool | None]:
        return self.at([self.signature.sizes(point) for point in points], flags)

    def at(self, shapes: Sequence[Mapping[str, int]], flags: str | None = None) -> list[bool | None]:
        said: list[bool | None] = []
        for own, answer in zip(
            shapes, self._references.accepts(shapes, flags, sorted(self.batched)), strict=True
        ):
            accepted = answer.value or Acceptance()
            if refusal := answer.invalid or accepted.rejection:
                self.refusals[tuple(own.values())] = refusal
            self.flags_matter |= accepted.partly
            self.contradictions = {**accepted.contradictions, **self.contradictions}
            said.append(None if answer.skipped else not refusal)
        return said


def with_batch(
    prepared: PreparedModel, ignored: tuple[str, ...] = ()
) -> tuple[dict[str, list[Demand]], list[str]]:
    """The demands for each setting of the flags, and the outputs that must keep the batch.

    An output that says it has a row for each row of the batch is held to that, unless it never has.
    """
    signature, reading, model = prepared.request.signature, prepared.reading, prepared.reference
    found = {flags: graph_rules.on_ties(each.demands, signature) for flags, each in reading.settings.items()}
    batch = "" if signature.batch is None else signature.axes[signature.batch]
    chosen = {name for each in model.selections for name in each.followers}
    judged = Gate(Tolerances(ignored=ignored), "fp32").judges
    batched = [
        t.name
        for t in model.outputs
        if batch and t.dims[:1] == (batch,) and t.name not in chosen and judged(t.name)
    ]
    for name, flags in itertools.product(list(batched), found):
        if (rows := reading.rows(name, flags)) not in (None, 0):
            assert rows is not None
            own = graph_rules.on_ties(
                [Demand(f"output '{name}'", _KEEPS_BATCH, (rows, sizes.axis(batch)))], signature
            )
            if not own or graph_rules.nearest([*found[flags], *own], signature, (2,) * len(signature.axes)):
                found[flags] += own
            elif name in batched:
                batched.remove(name)
    return found, batched


def unaudited(prepared: PreparedModel, ignored: tuple[str, ...]) -> tuple[Rule, Rule]:
    """What the graph alone says, with the sizes that run only by broadcasting and without them."""
    signature, envelope = prepared.request.signature, prepared.request.envelope()
    own = _for_any_flags(with_batch(prepared, ignored)[0], signature, envelope.box)
    return graph_rules.rule(own, signature, envelope), graph_rules.rule(own, signature, envelope, strict=True)


def _for_any_flags(
    by_flags: Mapping[str, Sequence[Demand]], signature: Signature, box: Box
) -> Sequence[Demand]:
    first, *others = by_flags.values()
    if all(each == first for each in others):
        return first
    return graph_rules.either(
        [graph_rules.pruned(each, signature, box) for each in (first, *others)], signature, box
    )


class Discovery:
    """`earlier` is what a run before this one found before its budget was spent."""

    def __init__(
        self,
        references: References,
        prepared: PreparedModel,
        ignored: tuple[str, ...],
        budget: float,
        earlier: ModelRules | None,
    ) -> None:
        self._references, self._prepared, self._ignored = references, prepared, ignored
        self._request, self._budget, self._earlier = prepared.request, budget, earlier
        self._notes: list[str] = []
        blind = prepared.reading.blind
        self._sampled = f"the sizes at {blind[0]} cannot be read from the graph" if blind else ""

    def run(self) -> ModelRules:
        if obstacle := self._references.obstacle():
            return ModelRules(self._request.signature, obstacle=obstacle)
        if self._sampled:
            self._request = _guessed_ties(self._request, Oracle(self._references, self._request.signature))
        by_flags, batched = with_batch(replace(self._prepared, request=self._request), self._ignored)
        oracle = self._oracle = Oracle(self._references, self._request.signature, batched)
        self._try_smallest(by_flags)
        signature, envelope = self._request.signature, self._request.envelope()
        rule, left = self._audited(
            _for_any_flags(by_flags, signature, envelope.box),
            None,
            self._earlier.rule if self._earlier else None,
        )
        strict = graph_rules.rule(left, signature, envelope, strict=True)
        rule = self._without_broadcasts(rule, strict, left)
        rule = replace(rule, ties=self._tying(rule), example=next(iter(oracle.refusals.values()), ""))
        self._explain_rejected(rule, left)
        if broken := list(oracle.contradictions.values()):
            self._notes.append(
                f"The model's {broken[0]}." + (f" So do {len(broken) - 1} more." if len(broken) > 1 else "")
            )
        flag_rules = None
        if len(by_flags) > 1 and (oracle.flags_matter or len(set(map(tuple, by_flags.values()))) > 1):
            before = (self._earlier and self._earlier.flag_rules) or {}
            flag_rules = {
                flags: self._audited(own, flags, before.get(flags))[0] for flags, own in by_flags.items()
            }
            flag_rules = (
                None
                if all(each.stated == rule.stated and each.confirmed for each in flag_rules.values())
                else flag_rules
            )
        return ModelRules(
            signature, rule, "", tuple(self._notes), flag_rules, strict.conditions, self._sampled
        )

    def _try_smallest(self, by_flags: Mapping[str, Sequence[Demand]]) -> None:
        """A cache starts at 0 only if the model takes that. An output that is wrong at a batch of 1 has no batch."""
        request, oracle, reading = self._request, self._oracle, self._prepared.reading
        signature, envelope = request.signature, request.envelope()
        unread = {
            name for name in oracle.batched if any(reading.rows(name, flags) is None for flags in by_flags)
        }
        caches = [axis for axis in signature.caches if axis in request.assumed]
        if not (unread or caches):
            return
        rule = graph_rules.rule(next(iter(by_flags.values())), signature, envelope, strict=True)
        if (low := Space(signature, envelope, [rule]).snap(envelope.box.min)) is None:
            return
        if unread and signature.batch is not None:
            oracle.batched -= unread
            oracle([moved(low, signature.batch, 1)])
            oracle.batched |= unread - oracle.contradictions.keys()
        if caches and 0 in low and oracle([low]) == [False]:
            self._request = replace(
                request, mins=tuple({**each, **dict.fromkeys(caches, 1)} for each in request.mins or ({},))
            )
            self._notes.append(f"The model takes no empty {text.joined(caches)}, so it starts at 1.")

    def _audited(
        self, own: Sequence[Demand], flags: str | None, earlier: Rule | None
    ) -> tuple[Rule, list[Demand]]:
        """The rule, and the demands that the reference has not refuted."""
        signature, envelope = self._request.signature, self._request.envelope()
        whole, known, left = Space(signature, envelope), answers(earlier), list(own)
        while True:
            rule = graph_rules.rule(left, signature, envelope)
            points = [point for point in graph_rules.audit(whole, rule) if point not in known]
            known.update(zip(points, self._oracle(points, flags), strict=True))
            run = [signature.sizes(point) for point, said in known.items() if said]
            # ONNX Runtime overlooks some misfits of an empty tensor, which says nothing of other shapes.
            run = [
                each
                for each in run
                if (broken := rule.broken(each)) and not demands.meets_empty(broken, each)
            ]
            if not run:
                break
            refuted = [each for each in left if not all(map(demands.stored(each).holds, run))]
            self._sampled = (
                self._sampled or f"the reference does without what {refuted[0].node} seems to need"
            )
            left = [each for each in left if each not in refuted]
        space = whole.narrowed(rule)
        if any(said is False and space.accepts(point) for point, said in known.items()) and signature.axes:
            self._sampled = self._sampled or "the reference rejects a shape that the graph seems to allow"
        if self._sampled and space.count():
            learner = Learner(space, lambda points: self._oracle(points, flags), self._budget, known)
            more = learner.learn(graph_rules.audit(whole, rule), screen=True, scan=_SCAN_SECONDS)
            known |= answers(more)
            rule = replace(
                rule,
                domain=more.domain,
                conditions=(*rule.conditions, *more.conditions),
                confirmed=more.confirmed,
            )
        accepted, rejected = (
            frozenset(point for point in known if known[point] is said) for said in (True, False)
        )
        return replace(rule, accepted=accepted, rejected=rejected), left

    def _without_broadcasts(self, rule: Rule, strict: Rule, own: Sequence[Demand]) -> Rule:
        """Where nothing else runs inside the envelope, though other sizes do."""
        signature, envelope = self._request.signature, self._request.envelope()
        if not rule.accepted or Space(signature, envelope, [strict]).count():
            return rule
        if not (near := graph_rules.nearest(own, signature, envelope.box.max)):
            return rule
        self._notes.append(
            "Inside the envelope, the model runs only by broadcasting a 1. "
            f"It is made for {text.sizes_text(signature, near[0])}."
        )
        return replace(strict, rejected=rule.rejected) if self._request.assumed else rule

    def _tying(self, rule: Rule) -> tuple[Condition, ...]:
        """For each tie, a demand that a shape off it breaks, if the reference agrees. It also says so in the notes."""
        signature, found = self._request.signature, list[Condition]()
        accepted = map(signature.sizes, sorted(rule.accepted, key=sum))
        base = min(accepted, key=lambda own: any(own[tie.axis] < 3 for tie in signature.ties), default={})
        tests = (
            [
                demands.stored(each)
                for each in self._prepared.reading.demands
                if len(sizes.axes(*each.sides)) > 1
            ]
            if signature.ties
            else []
        )
        tests = [each for each in tests if base and each.holds(base)]
        for tie in signature.ties if base else ():
            shapes = [
                {**base, tie.axis: size} for size in (base[tie.axis] + 1, base[tie.axis] - 1) if size > 1
            ]
            broken = [
                (own, test) for own in shapes if (test := next((t for t in tests if not t.holds(own)), None))
            ]
            if broken and len(found) < len(_UNEQUAL) and self._oracle.at([broken[0][0]]) == [True]:
                broken = []
            found += (test for _, test in broken)
            if tie.axis in self._prepared.asked_axes:
                exact = tie.required or len(broken) == len(shapes)
                words = (
                    "Found that the model needs {}."
                    if exact
                    else "Swept only {}, the least that the model accepts."
                )
                if len(self._notes) < len(_UNEQUAL):
                    self._notes.append(words.format(text.labelled(signature, tie)))
        return tuple(dict.fromkeys(found))

    def _explain_rejected(self, rule: Rule, own: Sequence[Demand]) -> None:
        """The shapes that the user spelt out."""
        request, signature = self._request, self._request.signature
        space = Space(signature, request.envelope(), [rule])
        low, high = space.box
        given = {"--max": high, **({"--min": low} if not request.assumed and low != high else {})}
        for opt in request.opts[:1]:
            given["--opt"] = tuple(
                opt.get(axis, size) for axis, size in zip(signature.axes, high, strict=True)
            )
        for option, point in given.items():
            at = signature.sizes(point)
            if rule.accepts(point, at) is not False or (option == "--max" and space.slabs(space.box)):
                continue
            broken = rule.broken(at)
            said = (
                broken.complaint(at)
                if isinstance(broken, rules.Demand)
                else self._oracle.refusals.get(tuple(at.values()))
            )
            sides = [space.snap(point, Box(low, point)), space.snap(point, Box(point, high))]
            near = (
                [each for each in sides if each]
                if self._sampled
                else graph_rules.nearest(own, signature, point)
            )
            sizes_text = "; ".join(text.sizes_text(signature, each) for each in sorted(near))
            hint = f"The nearest sizes that work: {sizes_text}." if near else "No size near it works."
            what = (
                f"{option} ({text.sizes_text(signature, point)}). {hint}"
                if signature.axes
                else "its one shape."
            )
            self._notes.append(f"The model rejects {what}" + (f" It says: {said}" if said else ""))


def _guessed_ties(request: Request, oracle: Oracle) -> Request:
    """Where the graph cannot be read: the equalities and sums that --max suggests, if the model needs them."""
    signature = request.signature
    highs = {axis: request.high(axis) or 0 for axis in signature.axes}
    guesses = {
        b: Tie(b, a, True)
        for a, b in reversed(list(itertools.combinations(highs, 2)))
        if highs[a] == highs[b]
    }
    for a, b, c in itertools.permutations(
        [axis for axis in highs if axis not in guesses][: len(_UNEQUAL)], 3
    ):
        if highs[a] == highs[b] + highs[c] and not {a, b, c} & guesses.keys():
            guesses[a] = Tie(a, f"{b} + {c}", True)
    tied = signature.tied(guesses.values())
    box = Space(tied, replace(request, signature=tied).envelope()).box
    for side in (64, 224) if guesses else ():
        base = tied.sizes(box.clamp(tuple(2 if n == tied.batch else side for n in range(len(tied.axes)))))
        if oracle.at([base]) == [True]:
            said = [
                oracle.at([{**base, axis: size} for size in (base[axis] + 1, 2 * base[axis])])
                for axis in guesses
            ]
            needed = [tie for tie, own in zip(guesses.values(), said, strict=True) if own == [False, False]]
            return replace(request, signature=signature.tied(needed))
    return request
