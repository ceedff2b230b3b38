"""From a prepared model and the options to the plan of a sweep."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from shapesweep.backends.protocol import Task
from shapesweep.errors import MachineError, UsageError
from shapesweep.isolation import memory
from shapesweep.isolation.environment import environment
from shapesweep.options.traffic import read_traffic
from shapesweep.reporting import live_status
from shapesweep.rules import demands
from shapesweep.shapes import text
from shapesweep.shapes.profiles import Box, Point
from shapesweep.shapes.rules import Envelope, Rule
from shapesweep.shapes.space import Space
from shapesweep.store import ids
from shapesweep.store.journal import Journal
from shapesweep.store.sweeps import METHOD, Lane, Plan
from shapesweep.store.trials import Attempt
from shapesweep.sweep import lanes, past_data, schedule
from shapesweep.sweep.assessing import CALIBRATED, Assessment
from shapesweep.sweep.prebuild import Prebuild
from shapesweep.sweep.resources import Resources
from shapesweep.sweep.rule_finder import RuleFinder

_BUDGETS = ("max_builds", "time_budget", "keep_engines")


class PlanMaker:
    """What is costly to find out is kept in the journal."""

    def __init__(self, resources: Resources, journal: Journal, rules: RuleFinder) -> None:
        self._resources, self._rules, self._options = resources, rules, resources.options
        self._journal, self.notes = journal, resources.notes
        self._environment = environment()
        self._saving = threading.Lock()
        self.prebuild: Prebuild | None = None

    def first_build(self, backends: Sequence[lanes.Available]) -> None:
        """Starts on the profile that the graph alone foretells. Until the plan is made, it is a sweep of its own."""
        prepared, options, journal, backend = self._rules.prepared, self._options, self._journal, backends[0]
        obstacle = "--build-only was given" if options.build_only else backend.capabilities.cannot_run
        planned, _ = lanes.plan(backend, options.precision, prepared.model, obstacle, [])
        lane = next((each for each in planned if not each.converted), None)
        if lane is None:
            return
        rule = self._rules.foretold()
        plan = self._plan(self._rules.envelope([rule], quiet=True), [lane], rule)
        space = Space(plan.signature, plan.envelope, [rule])
        profile = schedule.first_profiles(options, self._rules.request, space, lane, plan)[0]
        if not (obstacle or options.memory):
            self._check_room(space, profile.max)
        if options.memory and sum(plan.tensor_bytes(profile.max)) > options.memory:
            return

        name = ids.of("first", plan.settings, lane, profile)

        def save(attempt: Attempt) -> None:
            with self._saving:
                if not journal.begun:
                    journal.begin(replace(plan, id=name))
                    journal.add(attempt)
                    self._resources.progress.tell_once(
                        live_status.builds(lane.precision, plan.signature, profile)
                    )

        attempt = Attempt(
            name, lane.backend, lane.precision, profile, gpu=lane.gpu, thorough=True, ended="begun"
        )
        host, ranges = self._resources.host, plan.signature.ranges(profile)
        task = Task(
            lane.precision, options.build, cache=host.scratch / "first.cache" if options.cache else None
        )
        self.prebuild = Prebuild(
            host, task, prepared.model.path, ranges, options.timeout is None, attempt, save
        )

    def _check_room(self, space: Space, top: Point) -> None:
        signature, point = space.signature, space.snap(top) or top
        sizes = demands.tensor_bytes(self._rules.prepared.reading, signature, ())
        if (needed := sizes.values(signature.sizes(point))[sizes.sides[0]]) > (free := memory.available()):
            raise UsageError(
                f"At {text.sizes_text(signature, point)} the inputs alone take {text.size_text(needed)}, and this "
                f"machine has {text.size_text(free)} free. Lower --max, or give --memory or --build-only."
            )

    def begin(self, backends: Sequence[lanes.Available]) -> None:
        """Asks the reference and the builders, and opens the sweep in the journal."""
        plan = self._asked(backends)
        with self._saving:
            self._journal.begin(plan)

    def _asked(self, backends: Sequence[lanes.Available]) -> Plan:
        prepared, options, resources = self._rules.prepared, self._options, self._resources
        resources.progress.say("reading which shapes work")
        with ThreadPoolExecutor(2) as beside, resources.host.launcher.stopping_on_error():
            trying = beside.submit(lambda: [self._cannot_run(each) for each in backends])
            model = self._rules.model_rules()
            signature = self._rules.request.signature
            space = Space(
                signature,
                self._rules.envelope([model.rule], quiet=True)
                if model.rule
                else self._rules.request.envelope(),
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
                lambda: {b.name: rule for b in backends if (rule := self._rules.builder_rule(b, space))}
            )
            envelope = self._rules.envelope([model.rule] if model.rule else list(asking.result().values()))
            resources.progress.say(
                "measuring what rounding does to the model" if not all(obstacles) else "converting the model"
            )
            accepted = None if model.obstacle else Space(signature, envelope, [model.rule])
            remember = partial(self._journal.remembered, keep=lambda said: said is not None)
            runs = not all(obstacles)
            with closing(
                Assessment(
                    resources.host,
                    prepared,
                    accepted,
                    options.plain_conversion,
                    resources.folder,
                    remember,
                    runs,
                )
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
            resources.references.feed(recipe)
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
        prepared, options, signature = self._rules.prepared, self._options, self._rules.request.signature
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
            assumed=tuple(self._rules.request.assumed),
            barriers=prepared.model.barriers,
            warm_up=self._warm_up(envelope.box) if options.warm_up else None,
        )

    def _warm_up(self, box: Box) -> Point:
        """An axis that the option leaves out is at its maximum."""
        signature = self._rules.request.signature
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
                backend, self._options.precision, self._rules.prepared.model, obstacle, self.notes
            )
            if self._options.engine:  # It is judged by the noise of its precision, and nothing is converted.
                own = [replace(lane, converted="") for lane in own]
            planned += map(assessed.completed, own)
            not_swept |= lacking
        if not planned:
            raise MachineError(" ".join(not_swept.values()))
        if (
            any(lane.converted and lane.precision in CALIBRATED for lane in planned)
            and not self._rules.prepared.recipe.samples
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
        return self._journal.remembered(
            str,
            name,
            lambda: self._resources.builder_host.call(lanes.obstacle, backend, options.build),
            lambda words: not words,
        )
