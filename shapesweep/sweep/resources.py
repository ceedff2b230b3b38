"""What a sweep works with: its prepared model, this machine, the reference, and perhaps a cluster."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shapesweep.backends import system
from shapesweep.errors import MachineError
from shapesweep.isolation.cluster import Cluster
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Launcher, Stopped
from shapesweep.options import Options
from shapesweep.reporting.progress import Progress
from shapesweep.store import folders, ids
from shapesweep.store.journal import Journal
from shapesweep.sweep import lanes, preparation, remote
from shapesweep.sweep.preparation import PreparedModel
from shapesweep.sweep.references import References


@dataclass(frozen=True)
class Resources:
    prepared: PreparedModel
    options: Options
    folder: Path
    host: Host
    references: References
    cluster: Cluster | None
    progress: Progress
    notes: list[str]

    @property
    def builder_host(self) -> Cluster | Host:
        """Where questions to a builder go. A cluster's builder need not be installed on this machine."""
        return self.cluster or self.host

    @property
    def at_once(self) -> int:
        """How many trials run side by side. A builder that times kernels must have no neighbour on its GPU."""
        room = sum(each.most for each in self.host.builders.values())
        return self.options.jobs or min(self.host.jobs, room)

    def backends(self) -> list[lanes.Available]:
        """Also settles how many builders may share a GPU."""
        options, host = self.options, self.host
        if self.cluster:
            found = remote.find(self.cluster, options.backend, options.build, self.notes)
            host.trials.most = options.jobs or self.cluster.slots
            return found
        found = lanes.find(host, options.backend, options.build, self.notes)
        if any(each.capabilities.builds_on_gpu for each in found):
            for each in host.builders.values():
                each.most = 1
        return found


@contextmanager
def opened(
    model: PreparedModel,
    options: Options,
    folder: Path,
    launcher: Launcher | None,
    journal: Journal | None = None,
    progress: Progress | None = None,
) -> Iterator[Resources]:
    """Only a sweep has a `journal`. On leaving, every worker is ended."""
    notes: list[str] = []
    with folders.scratch(folder) as scratch, ExitStack() as stack:
        host = Host(scratch, options.stage_seconds, options.jobs, options.devices, launcher=launcher)
        stack.callback(host.close)
        progress = progress or Progress(options.progress and not options.dry_run)
        if "auto" in options.backend and (hidden := system.hidden_tensorrt()):
            progress.tell(hidden)
        ready = preparation.prepare(model, options, host, folder, notes)
        preparation.check_size(ready, options)
        if journal:
            journal.watch = host.watch
            _part_with_other_model(journal, ready, options, progress)
        references = References(host, ready.reference, ready.recipe, options.reference == "cuda")
        stack.enter_context(closing(references))
        cluster = None
        if options.ray and journal:
            cluster = stack.enter_context(closing(Cluster(options.ray, host, ids.of(str(folder.absolute())))))
            samples = [file for each in ready.recipe.samples for file in each.files.values()]
            cluster.share([*ready.model.files, *ready.reference.files, *samples, *options.build_files])
        stack.callback(host.launcher.stop)
        if options.reference == "cuda":  # Raises if it would fall back to the CPU.
            references.obstacle()
        if options.time_budget and journal:
            alarm = threading.Timer(options.time_budget, host.launcher.stop)
            stack.callback(alarm.cancel)
            alarm.start()
        try:
            yield Resources(ready, options, folder, host, references, cluster, progress, notes)
        except Stopped:
            raise MachineError(f"--time-budget {options.time_budget:g} ran out before any build.") from None


def _part_with_other_model(
    journal: Journal, model: PreparedModel, options: Options, progress: Progress
) -> None:
    if (before := journal.latest) and before.digest != model.digest:
        folders.withdraw_answer(journal.path.parent)
    if before and before.model != str(options.model) and model.digest != before.original_digest:
        progress.tell(f"{options.folder} held a sweep of {before.model}. Running that again brings it back.")
