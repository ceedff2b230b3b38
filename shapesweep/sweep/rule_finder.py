"""Finds the shapes that the model and each builder accept, and from them the envelope to sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

from shapesweep.analysis.findings import Findings
from shapesweep.backends.protocol import Task
from shapesweep.planning import grid
from shapesweep.shapes import text
from shapesweep.shapes.axes import Tie
from shapesweep.shapes.profiles import Box
from shapesweep.shapes.request import Request
from shapesweep.shapes.rules import Envelope, Rule
from shapesweep.shapes.space import Space, subtract
from shapesweep.store import ids
from shapesweep.store.journal import Journal
from shapesweep.store.sweeps import METHOD
from shapesweep.sweep import builder_rules, lanes, model_rules
from shapesweep.sweep.references import References
from shapesweep.sweep.resources import Resources

T = TypeVar("T")


@dataclass(frozen=True)
class _BuilderRule:
    rule: Rule | None


class RuleFinder:
    """`request` gains the ties that are found. Rules are kept in the journal, where there is one."""

    def __init__(self, resources: Resources, journal: Journal | None) -> None:
        self._resources, self.prepared, self._options = resources, resources.prepared, resources.options
        self._journal, self._notes = journal, resources.notes
        self._budget = min(resources.options.rule_budget, (resources.options.time_budget or float("inf")) / 3)
        self.request: Request = resources.prepared.request
        self._strict: Rule | None = None

    def foretold(self) -> Rule | None:
        """The model's rule from the graph alone, before the reference has audited it."""
        self.request = self.prepared.request
        rule, self._strict = model_rules.unaudited(self.prepared, self._options.ignore_output)
        return rule

    def _resumed(
        self, cls: type[T], name: str, find: Callable[[T | None], T], done: Callable[[T], bool]
    ) -> T:
        """What a budget cut short is the start for the next run."""
        earlier = self._journal.recall(cls, name) if self._journal else None
        if earlier is not None and done(earlier):
            return earlier
        if (found := find(earlier)) != earlier and self._journal:
            self._journal.keep(name, found)
        return found

    def _keep_refutation(self, name: str) -> None:
        """Where the last sweep's probes refuted the model's rule, it is sampled with those shapes known."""
        journal = self._journal
        if journal and journal.attempts and (kept := journal.recall(model_rules.ModelRules, name)):
            past = journal.history()
            invalid = any(p.invalid for own in past.attempts.values() for each in own for p in each.probes)
            if invalid and past.plan.model_rule == kept.rule:
                journal.keep(name, replace(kept, rule=Findings(past).safe.model_rule))

    def model_rules(self) -> model_rules.ModelRules:
        prepared, asked, ignored = self.prepared, self.prepared.request, self._options.ignore_output
        name = ids.of(
            "model",
            prepared.data_key,
            asked.signature,
            asked.envelope(),
            asked.mins,
            asked.opts,
            ignored,
            prepared.recipe.settings,
        )

        def discover(earlier: model_rules.ModelRules | None) -> model_rules.ModelRules:
            # The CUDA provider plans each new shape, which makes it far too slow for this.
            with ExitStack() as stack:
                references = self._resources.references
                if self._options.reference == "cuda":
                    references = stack.enter_context(
                        closing(References(self._resources.host, prepared.reference, prepared.recipe))
                    )
                return model_rules.Discovery(references, prepared, ignored, self._budget, earlier).run()

        self._keep_refutation(name)
        found = self._resumed(
            model_rules.ModelRules,
            name,
            discover,
            lambda each: bool(
                each.rule and all(r.confirmed for r in (each.rule, *(each.flag_rules or {}).values()))
            ),
        )
        self.request = replace(
            asked, signature=replace(found.signature, placeholders=asked.signature.placeholders)
        )
        self._strict = Rule(asked.envelope(), found.strict, True)
        self._notes += found.notes
        if found.obstacle:
            self._notes.append(
                f"The reference cannot load the model, so only builds were swept. It says: {found.obstacle}"
            )
        return found

    def join_names(self, backends: Sequence[lanes.Available]) -> None:
        """Where every builder holds axes equal, no other shape is worth sweeping."""
        asked, signature = self.prepared.request, self.prepared.request.signature
        pairs = [
            each.axes for each in builder_rules.joined_names(signature) if each.axes[1] in signature.axes
        ]
        if (
            pairs
            and self._options.grid != "exact"
            and all(each.capabilities.joins_names for each in backends)
        ):
            signature = signature.tied(
                Tie(b, a) for a, b in pairs if b in signature.axes and b not in signature.free([a])
            )
            self.prepared = replace(
                self.prepared,
                request=replace(asked, signature=signature),
                asked_axes=tuple(
                    axis
                    for axis in self.prepared.asked_axes
                    if axis in signature.axes or axis not in asked.signature.axes
                ),
            )

    def builder_rule(self, backend: lanes.Available, space: Space) -> Rule | None:
        options, can = self._options, backend.capabilities
        known = builder_rules.joined_names(space.signature) if can.joins_names else ()
        if not can.has_limits or not options.asks_builder:
            return Rule(space.envelope, known, confirmed=False) if known else None
        model = self.prepared.model
        task, gpu = (
            Task(model.native or "fp32", options.build),
            can.builds_on_gpu or bool(options.architecture or options.plugin),
        )
        asked = (self.prepared.digest, backend.name, can.version, options.build_id)

        def find(earlier: _BuilderRule | None) -> _BuilderRule:
            question = builder_rules.Question(
                backend.name,
                task,
                model.path,
                space,
                known,
                self.prepared.reading.strides,
                self._budget,
                gpu,
            )
            host = self._resources.builder_host
            return _BuilderRule(
                host.call(builder_rules.of_builder, question, earlier.rule if earlier else None)
            )

        name = ids.of("builder", METHOD, asked, space.signature, space.envelope, space.rules)
        return self._resumed(
            _BuilderRule, name, find, lambda each: bool(each.rule and each.rule.confirmed)
        ).rule

    def envelope(self, rules: Sequence[Rule | None], quiet: bool = False) -> Envelope:
        """With each minimum that the user left out raised to the smallest size that is accepted."""
        asked = self.request
        envelope, signature = asked.envelope(), asked.signature
        if not asked.assumed:
            return envelope
        space = Space(signature, envelope, rules)
        if (strict := space.narrowed(self._strict)).count():
            space = strict
        indices = [signature.axes.index(axis) for axis in asked.assumed]
        raised = Box(grid.assumed_minimum(asked, space), envelope.box.max)
        sizes = " ".join(f"{text.axis_names(signature)[index]}={raised.min[index]}" for index in indices)
        why = (
            "the smallest that the model accepts"
            if space.count() and any(rules)
            else "for want of anything better"
        )
        if any(space.count(part) for part in subtract(envelope.box, raised)):
            why = "which the model accepts. Some smaller shapes work too, and were not swept"
        if not quiet:
            self._notes.insert(0, f"Assumed a minimum of {sizes}, {why}. Set it with --min.")
        return replace(envelope, box=raised)
