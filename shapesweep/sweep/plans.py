"""From a prepared model and the options to the plan of a sweep."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from shapesweep.analysis.findings import Findings
from shapesweep.backends.protocol import Task
from shapesweep.errors import MachineError, UsageError
from shapesweep.isolation import memory
from shapesweep.isolation.environment import environment
from shapesweep.options.traffic import read_traffic
from shapesweep.planning import grid
from shapesweep.reporting import live_status
from shapesweep.rules import demands
from shapesweep.shapes import text
from shapesweep.shapes.axes import Tie
from shapesweep.shapes.profiles import Box, Point
from shapesweep.shapes.request import Request
from shapesweep.shapes.rules import Envelope, Rule
from shapesweep.shapes.space import Space, subtract
from shapesweep.store import ids
from shapesweep.store.journal import Journal
from shapesweep.store.sweeps import METHOD, Lane, Plan
from shapesweep.store.trials import Attempt
from shapesweep.sweep import builder_rules, lanes, model_rules, past_data, schedule
from shapesweep.sweep.assessing import CALIBRATED, Assessment
from shapesweep.sweep.prebuild import Prebuild
from shapesweep.sweep.references import References
from shapesweep.sweep.resources import Resources

T = TypeVar("T")
_BUDGETS = ("max_builds", "time_budget", "keep_engines")


@dataclass(frozen=True)
class _BuilderRule:
    rule: Rule | None


class PlanMaker:
    """What is costly to find out is kept in the journal, where there is one."""

    def __init__(self, site: Resources, journal: Journal | None) -> None:
        prepared, options = site.prepared, site.options
        self._prepared, self._options, self._references = prepared, options, site.references
        self._here, self._site = site, site.cluster or site.host
        self._journal, self.notes = journal, site.notes
        self._environment = environment()
        self._budget = min(options.rule_budget, (options.time_budget or float("inf")) / 3)
        self.request: Request = prepared.request
        self._strict: Rule | None = None
        self._saving = threading.Lock()
        self.prebuild: Prebuild | None = None

    def _remembered(self, cls: type[T], name: str, find: Callable[[], T], keep: Callable[[T], bool]) -> T:
        return self._journal.remembered(cls, name, find, keep) if self._journal else find()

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
        prepared, asked, ignored = self._prepared, self._prepared.request, self._options.ignore_output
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
                references = self._references
                if self._options.reference == "cuda":
                    references = stack.enter_context(
                        closing(References(self._here.host, prepared.reference, prepared.recipe))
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
        self.notes += found.notes
        if found.obstacle:
            self.notes.append(
                f"The reference cannot load the model, so only builds were swept. It says: {found.obstacle}"
            )
        return found

    def join_names(self, backends: Sequence[lanes.Available]) -> None:
        """Where every builder holds axes equal, no other shape is worth sweeping."""
        asked, signature = self._prepared.request, self._prepared.request.signature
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
            self._prepared = replace(
                self._prepared,
                request=replace(asked, signature=signature),
                asked_axes=tuple(
                    axis
                    for axis in self._prepared.asked_axes
                    if axis in signature.axes or axis not in asked.signature.axes
                ),
            )

    def _builder_rule(self, backend: lanes.Available, space: Space) -> Rule | None:
        options, can = self._options, backend.capabilities
        known = builder_rules.joined_names(space.signature) if can.joins_names else ()
        if not can.has_limits or not options.asks_builder:
            return Rule(space.envelope, known, confirmed=False) if known else None
        model = self._prepared.model
        task, gpu = (
            Task(model.native or "fp32", options.build),
            can.builds_on_gpu or bool(options.architecture or options.plugin),
        )
        asked = (self._prepared.digest, backend.name, can.version, options.build_id)

        def find(earlier: _BuilderRule | None) -> _BuilderRule:
            question = builder_rules.Question(
                backend.name,
                task,
                model.path,
                space,
                known,
                self._prepared.reading.strides,
                self._budget,
                gpu,
            )
            return _BuilderRule(
                self._site.call(builder_rules.of_builder, question, earlier.rule if earlier else None)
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
            self.notes.insert(0, f"Assumed a minimum of {sizes}, {why}. Set it with --min.")
        return replace(envelope, box=raised)

    def first_build(self, backends: Sequence[lanes.Available]) -> Prebuild | None:
        """Starts on the profile that the graph alone foretells. Until the plan is made, it is a sweep of its own."""
        prepared, options, journal, backend = self._prepared, self._options, self._journal, backends[0]
        obstacle = "--build-only was given" if options.build_only else backend.capabilities.cannot_run
        planned, _ = lanes.plan(backend, options.precision, prepared.model.native, obstacle, [])
        lane = next((each for each in planned if not each.converted), None)
        if lane is None or journal is None:
            return None
        self.request, (rule, self._strict) = (
            prepared.request,
            model_rules.unaudited(prepared, options.ignore_output),
        )
        plan = self._plan(self.envelope([rule], quiet=True), [lane], rule)
        space = Space(plan.signature, plan.envelope, [rule])
        profile = schedule.first_profiles(options, self.request, space, lane, plan)[0]
        if not (obstacle or options.memory):
            self._check_room(space, profile.max)
        if options.memory and sum(plan.tensor_bytes(profile.max)) > options.memory:
            return None

        name = ids.of("first", plan.settings, lane, profile)

        def save(attempt: Attempt) -> None:
            with self._saving:
                if not journal.begun:
                    journal.begin(replace(plan, id=name))
                    journal.add(attempt)
                    self._here.progress.tell(live_status.builds(lane.precision, plan.signature, profile))

        attempt = Attempt(
            name, lane.backend, lane.precision, profile, gpu=lane.gpu, thorough=True, ended="begun"
        )
        self.prebuild = Prebuild(
            self._here.host, options, prepared.model.path, lane, plan.signature.ranges(profile), attempt, save
        )
        return self.prebuild

    def _check_room(self, space: Space, top: Point) -> None:
        signature, point = space.signature, space.snap(top) or top
        sizes = demands.tensor_bytes(self._prepared.reading, signature, ())
        if (needed := sizes.values(signature.sizes(point))[sizes.sides[0]]) > (free := memory.available()):
            raise UsageError(
                f"At {text.sizes_text(signature, point)} the inputs alone take {text.size_text(needed)}, and this "
                f"machine has {text.size_text(free)} free. Lower --max, or give --memory or --build-only."
            )

    def begin(self, backends: Sequence[lanes.Available]) -> None:
        """Asks the reference and the builders, and opens the sweep in the journal."""
        plan = self._asked(backends)
        assert self._journal is not None
        with self._saving:
            self._journal.begin(plan)

    def _asked(self, backends: Sequence[lanes.Available]) -> Plan:
        prepared, options, here = self._prepared, self._options, self._here
        here.progress.say("reading which shapes work")
        with ThreadPoolExecutor(2) as beside, here.host.launcher.stopping_on_error():
            trying = beside.submit(lambda: [self._cannot_run(each) for each in backends])
            model = self.model_rules()
            signature = self.request.signature
            space = Space(
                signature,
                self.envelope([model.rule], quiet=True) if model.rule else self.request.envelope(),
                [model.rule],
            )
            unjudged = (
                "the reference cannot load the model" if model.obstacle and not options.build_only else ""
            )
            obstacles = [unjudged or each for each in trying.result()]
            if not all(obstacles) and not options.memory:
                self._check_room(space, space.box.max)
            if self.prebuild and all(obstacles):  # The build is the answer here, so nothing may slow it.
                while not wait([self.prebuild.result], 0.2).done:
                    pass
            asking = beside.submit(
                lambda: {b.name: rule for b in backends if (rule := self._builder_rule(b, space))}
            )
            envelope = self.envelope([model.rule] if model.rule else list(asking.result().values()))
            here.progress.say(
                "measuring what rounding does to the model" if not all(obstacles) else "converting the model"
            )
            accepted = None if model.obstacle else Space(signature, envelope, [model.rule])
            remember = partial(self._remembered, keep=lambda said: said is not None)
            runs = not all(obstacles)
            with closing(
                Assessment(here.host, prepared, accepted, options, here.folder, remember, runs)
            ) as assessed:
                planned, not_swept = self._lanes(backends, obstacles, assessed)
                found: dict[str, Any] = {
                    "roundings": {lane.name: said for lane in planned if (said := assessed.rounding(lane))}
                    or None,
                    "idle_branches": assessed.idle_branches() if runs else (),
                    "one_sided": assessed.one_sided() if runs else (),
                    "rows_independent": assessed.rows_independent(),
                    "moved": assessed.moved(),
                }
            limits = asking.result()
        recipe = replace(prepared.recipe, signature=signature).within(assessed.ranges)
        if assessed.ranges or signature != prepared.recipe.signature:
            self._references.feed(recipe)
        plan = replace(
            self._plan(envelope, planned, model.rule),
            builder_rules=limits,
            ranges=assessed.ranges or None,
            flag_rules=model.flag_rules,
            not_swept=not_swept or None,
            data=past_data.of(recipe),
            sampled=model.sampled,
            **found,
        )
        identity = {name: value for name, value in plan.options.items() if name not in _BUDGETS}
        data = (prepared.digest, prepared.data_key, plan.traffic)
        return replace(plan, id=ids.of(data, planned, identity, envelope, model.rule, limits))

    def _plan(self, envelope: Envelope, planned: Sequence[Lane], rule: Rule | None) -> Plan:
        prepared, options, signature = self._prepared, self._options, self.request.signature
        outputs, untied = tuple(each.name for each in prepared.model.outputs), Counter[str]()
        return Plan(
            id="",
            model=str(options.model),
            digest=prepared.digest,
            source=str(prepared.model.path),
            native=prepared.model.native,
            signature=signature,
            envelope=envelope,
            lanes=tuple(planned),
            model_rule=rule,
            builder_rules={},
            tolerances=options.tolerances,
            options=options.repeatable(),
            environment=self._environment,
            outputs=outputs,
            nodes=prepared.model.nodes,
            notes=tuple(self.notes),
            original=str(options.model.absolute()),
            output_tensors=prepared.model.outputs,
            original_digest=prepared.given_digest,
            traffic=read_traffic(options.traffic, signature, untied) if options.traffic else (),
            untied_traffic=dict(untied) or None,
            settings=ids.of(prepared.digest, prepared.reference_digest, options.build_id, signature.ties),
            files=prepared.files,
            method=METHOD,
            settings_of_profiles=prepared.recipe.settings,
            fixed_flags=prepared.recipe.fixed_flags,
            io_bytes=demands.tensor_bytes(prepared.reading, signature, prepared.model.outputs),
            sized_outputs=tuple(filter(prepared.reading.is_sized, outputs)),
            memory_limit=options.memory,
            assumed=tuple(self.request.assumed),
            barriers=prepared.model.barriers,
            warm_up=self._warm_up(envelope.box) if options.warm_up else None,
        )

    def _warm_up(self, box: Box) -> Point:
        """An axis that the option leaves out is at its maximum."""
        signature = self.request.signature
        sizes = signature.sizes(box.max)
        for each in self._options.warm_up:
            sizes |= text.sizes_of(each, signature)
        if not box.holds(point := signature.point(sizes)):
            raise UsageError(f"--warm-up ({text.sizes_text(signature, point)}) is outside the envelope.")
        return point

    def _lanes(
        self, backends: Sequence[lanes.Available], obstacles: Sequence[str], assessed: Assessment
    ) -> tuple[list[Lane], dict[str, str]]:
        planned: list[Lane] = []
        not_swept: dict[str, str] = {}
        for backend, obstacle in zip(backends, obstacles, strict=True):
            own, lacking = lanes.plan(
                backend, self._options.precision, self._prepared.model.native, obstacle, self.notes
            )
            if self._options.engine:  # It is judged by the noise of its precision, and nothing is converted.
                own = [replace(lane, converted="") for lane in own]
            planned += map(assessed.completed, own)
            not_swept |= lacking
        if not planned:
            raise MachineError(" ".join(not_swept.values()))
        if (
            any(lane.converted and lane.precision in CALIBRATED for lane in planned)
            and not self._prepared.recipe.samples
        ):
            self.notes.append(
                "int8 and fp8 are calibrated on synthetic data, so real inputs may fare worse. Give --inputs."
            )
        return planned, not_swept

    def _cannot_run(self, backend: lanes.Available) -> str:
        options, can = self._options, backend.capabilities
        if options.build_only:
            return "--build-only was given"
        name = ids.of(
            "runs", backend.name, can.version, can.gpu, can.driver, bool(can.cannot_run), options.build_id
        )
        return self._remembered(
            str,
            name,
            lambda: self._site.call(lanes.obstacle, backend, options.build),
            lambda words: not words,
        )
