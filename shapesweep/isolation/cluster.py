"""Trials on a Ray cluster. Each is a Ray task that runs the usual isolated worker on its node."""

from __future__ import annotations

import io
import logging
import os
import pickle
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shapesweep.errors import MachineError, ShapesweepError
from shapesweep.isolation import node
from shapesweep.isolation.host import Host
from shapesweep.isolation.workers import Stopped

S = TypeVar("S")

_CHUNK = 64 * 2**20
_SHARING_A_GPU = 8
_RETRIES = 10
_GRACE = 60  # Seconds to wait for a node to come back before giving up.


class Cluster:
    """`name` tells this run's folders on the nodes from those of other runs."""

    def __init__(self, address: str, host: Host, name: str) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise MachineError("--ray needs Ray. Install shapesweep with its [ray] extra.") from None
        self._ray, self._host, self._name = ray, host, name
        self._token = uuid.uuid4().hex
        self._connected = not ray.is_initialized()
        if self._connected:
            # The nodes run this very copy of the package, whatever they have installed.
            code = {"py_modules": [str(Path(__file__).parents[1])]}
            try:
                ray.init(address, runtime_env=code, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise MachineError(f"Cannot connect to the Ray cluster at {address}: {error}") from None
        self._task = ray.remote(max_retries=_RETRIES, max_calls=0)(node.call)
        self._files: dict[str, list[Any]] = {}
        self._lock = threading.Lock()
        self._gpus = 1 / _SHARING_A_GPU if ray.cluster_resources().get("GPU") else 0
        self._only: set[str] | None = None

    def _nodes(self) -> list[dict[str, Any]]:
        """The living nodes that may run trials."""
        return [
            each
            for each in self._ray.nodes()
            if each["Alive"]
            and each["Resources"].get("CPU")
            and each["Resources"].get("GPU", 0) >= self._gpus
            if self._only is None or each["NodeID"] in self._only
        ]

    @property
    def slots(self) -> int:
        """How many trials can run at once."""
        resources = [each["Resources"] for each in self._nodes()]
        return max(
            sum(int(min(r["CPU"], r["GPU"] / self._gpus if self._gpus else r["CPU"])) for r in resources), 1
        )

    def share(self, paths: Iterable[Path]) -> None:
        """Puts files in the object store, from which each node copies them once."""
        with self._lock:
            for path in paths:
                if str(path) not in self._files:
                    with path.open("rb") as file:
                        chunks = iter(partial(file.read, _CHUNK), b"")
                        self._files[str(path)] = [self._ray.put(chunk) for chunk in chunks]

    def agree_on(self, describe: Callable[[str], tuple[str, S]], notes: list[str]) -> S:
        """`describe` gives a node's kind and what it has. Nodes of another kind than most are left out."""
        kinds: dict[str, dict[str, S]] = defaultdict(dict)
        for each in self._nodes():
            kind, found = describe(each["NodeID"])
            kinds[kind][each["NodeID"]] = found
        if not kinds:
            raise MachineError("The Ray cluster has no node with CPUs to run trials on.")
        chosen = max(sorted(kinds), key=lambda kind: len(kinds[kind]))
        if others := sorted(set(kinds) - {chosen}):
            self._only = set(kinds[chosen])
            notes.append(
                f"Only the nodes with {chosen} were used. Nothing here speaks for {' or '.join(others)}."
            )
        return next(iter(kinds[chosen].values()))

    def take_whole_gpus(self) -> None:
        self._gpus = self._gpus and 1

    def call(
        self, function: Callable[..., S], *arguments: Any, on: str | None = None, alone: bool = False
    ) -> S:
        """Runs `function(host, *arguments)` on a node, with shared paths pointing at the node's copies."""
        with self._lock:
            files = dict(self._files)
        payload = io.BytesIO()
        _PathPickler(payload, files).dump((function, arguments))
        nodes = [on] if on else self._only
        where = {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}} if nodes else {}
        task = self._task.options(num_cpus=1, num_gpus=1 if alone and self._gpus else self._gpus, **where)
        return self._result(
            task.remote(self._name, self._token, self._host.timeout, files, payload.getvalue())
        )

    def _result(self, reference: Any) -> Any:
        checked = seen = time.monotonic()
        try:
            while not self._ray.wait([reference], timeout=0.2)[0]:
                if self._host.launcher.stopped.is_set():
                    self._ray.cancel(reference, force=True)
                    raise Stopped
                if time.monotonic() > checked + 5:
                    checked = time.monotonic()
                    seen = checked if self._nodes() else seen
                    if checked > seen + _GRACE:
                        raise MachineError("The Ray cluster has lost every node that could run trials.")
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), ShapesweepError):
                raise cause from None
            raise MachineError(f"The Ray cluster failed: {error}") from None

    def close(self) -> None:
        clear = self._ray.remote(num_cpus=0)(node.clear)
        alive = [each["NodeID"] for each in self._ray.nodes() if each["Alive"]]
        cleared = [
            clear.options(label_selector={"ray.io/node-id": each}).remote(self._name) for each in alive
        ]
        self._ray.wait(cleared, num_returns=len(cleared), timeout=20)
        if self._connected:
            self._ray.shutdown()


class _PathPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: dict[str, Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, (Path, str)) and str(value) in self._shared:
            return isinstance(value, Path), str(value).encode()
        return None
