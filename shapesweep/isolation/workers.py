"""The parent's side of isolation. It owns the clock and the kill, and trusts nothing to the worker."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, cast, get_args

import psutil

from shapesweep.errors import MachineError
from shapesweep.isolation import child, memory
from shapesweep.store.statuses import Stage
from shapesweep.store.trials import Failure

S = TypeVar("S")

_TICK = 0.1
# Thread pools that start on import would not survive a fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


class Stopped(Exception):
    """The sweep was interrupted or ran out of time, and its workers were ended."""


class Failed(Exception):
    """A call was refused, or its process died or overran. `fatal` means that the worker is spent."""

    def __init__(self, failure: Failure, fatal: bool) -> None:
        super().__init__("\n".join(failure.messages))
        self.failure, self.fatal = failure, fatal


@dataclass
class _Process:
    pid: int
    requests: IO[bytes]
    replies: IO[bytes]
    exit_code: Callable[[], int | None]  # None while it lives.
    release: Callable[[], None]


def _python(call: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a function of `child` with our own import path, so that a bare checkout works too."""
    path = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
    if path[0] in path[1:]:
        del path[0]
    code = f"import sys; sys.path[:] = {path!r}; from shapesweep.isolation import child; child.{call}"
    python, environment = sys.executable, {**os.environ, **_ENVIRONMENT}
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP  # Ctrl-C is for the parent alone.
        # A venv's python.exe only starts the real one, which is the process to watch and to kill.
        python, environment["__PYVENV_LAUNCHER__"] = vars(sys)["_base_executable"], sys.executable
    return subprocess.Popen([python, "-c", code], env=environment, start_new_session=True, **options)


def _spawn(log: IO[bytes]) -> _Process:
    lifeline = os.pipe() if sys.platform == "linux" else ()
    call = f"spawned({lifeline[0] if lifeline else None})"
    process = _python(call, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, pass_fds=lifeline[:1])
    assert process.stdin and process.stdout

    def release() -> None:
        process.kill()
        process.wait()
        for end in lifeline:
            os.close(end)

    return _Process(process.pid, process.stdin, process.stdout, process.poll, release)


class _ForkServer:
    def __init__(self, preload: Sequence[str]) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            call = f"fork_server({theirs.fileno()}, {list(preload)!r})"
            self.process = _python(call, pass_fds=[theirs.fileno()], **quiet)

    def fork(self, log: IO[bytes]) -> _Process | None:
        """None if the server has died."""
        (report, theirs), (asked, requests), (replies, answers), (watched, lifeline) = (
            os.pipe() for _ in range(4)
        )
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"f"], [theirs, asked, answers, watched, log.fileno()])
        for each in (theirs, asked, answers, watched):
            os.close(each)
        if not (started := os.read(report, child.NUMBER.size)):
            for each in (report, requests, replies, lifeline):
                os.close(each)
            return None
        (pid,) = child.NUMBER.unpack(started)
        os.set_blocking(report, False)

        def exit_code() -> int | None:
            try:
                data = os.read(report, child.NUMBER.size)
            except BlockingIOError:
                return None
            return child.NUMBER.unpack(data)[0] if data else None

        def release() -> None:
            os.close(lifeline)
            os.set_blocking(report, True)
            os.read(report, child.NUMBER.size)  # Returns once it is gone, and its memory with it.
            os.close(report)

        return _Process(pid, os.fdopen(requests, "wb"), os.fdopen(replies, "rb"), exit_code, release)

    def close(self) -> None:
        self._control.close()
        self.process.kill()
        self.process.wait()


class Launcher:
    """Starts workers, from any thread. After `stop`, every call on any of them raises Stopped."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.memory_limit = int(memory.available() * 0.85)
        self.peak_memory = 0
        self._forks = sys.platform == "linux" and os.environ.get("SHAPESWEEP_START") != "spawn"
        self._servers: dict[tuple[str, ...], _ForkServer] = {}
        self._lock = threading.Lock()

    def warm(self, preload: Sequence[str]) -> _ForkServer | None:
        """Starts importing these modules, for the workers that will name them."""
        with self._lock:
            server = self._servers.get(tuple(preload))
            if self._forks and (server is None or server.process.poll() is not None):
                server = self._servers[tuple(preload)] = _ForkServer(preload)
            return server

    def start(
        self, preload: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
    ) -> Worker:
        if self.stopped.is_set():
            raise Stopped
        with log.open("ab") as file:
            offset = file.tell()
            server = self.warm(preload)
            # If importing a module kills the server, a worker of its own shows how.
            process = (server and server.fork(file)) or _spawn(file)
        return Worker(self, process, log, offset, environment or {})

    @contextlib.contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """An error or an interrupt ends every worker before it goes on up, so that no thread is waited for."""
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.stopped.set()

    def close(self) -> None:
        self.stop()
        for server in self._servers.values():
            server.close()


class _Calls:
    """Stands in for a service: `calls.build(...)` becomes `call("build", ...)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)


class Worker(Generic[S]):
    """One process, holding one service. Close it when done.

    A method whose name begins with a stage fails in that stage, and any other in `stage`. `seconds` holds how long
    each stage last took.
    """

    patience: float = 300
    stage: Stage = "probe"

    def __init__(
        self, launcher: Launcher, process: _Process, log: Path, offset: int, environment: Mapping[str, str]
    ) -> None:
        self._launcher, self._process, self._log, self._offset = launcher, process, log, offset
        self._environment = dict(environment)
        self._replies: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._closed = self.spent = False
        self.seconds: dict[Stage, float] = {}
        self.pid = process.pid
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with self._process.replies as replies, contextlib.suppress(Exception):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)

    def within(self, timeout: float, progress: Path | None = None) -> S:
        """The service, whose methods run in the process and raise Failed. A touch of `progress` resets the clock."""
        return cast(S, _Calls(partial(self.call, timeout=timeout, progress=progress)))

    @property
    def service(self) -> S:
        """For work that is no stage of a trial, which a short --timeout should not cut."""
        return self.within(self.patience)

    def call(
        self,
        name: str,
        *arguments: Any,
        timeout: float,
        stage: Stage | None = None,
        progress: Path | None = None,
    ) -> Any:
        """The first call names the service as `module:Class`; the others name its methods."""
        verb = name.partition("_")[0]
        stage = stage or (cast(Stage, verb) if verb in get_args(Stage) else self.stage)
        begun = time.perf_counter()
        with contextlib.suppress(OSError):  # Its death is noticed below.
            child.send(self._process.requests, (name, arguments, self._environment))
        try:
            kind, value = self._wait(stage, timeout, progress)
        finally:
            self.seconds[stage] = time.perf_counter() - begun
        if kind == "refusal":
            self.spent |= value[1]
            raise Failed(Failure(stage, "refused", value[0]), fatal=value[1])
        if kind == "error":
            raise value
        if kind == "bug":
            raise MachineError(f"shapesweep itself failed in a worker, during {stage}:\n{value}")
        return value

    def _wait(self, stage: Stage, timeout: float, progress: Path | None) -> tuple[str, Any]:
        deadline = time.monotonic() + timeout
        silent_since = None
        while not self._launcher.stopped.is_set():
            with contextlib.suppress(queue.Empty):
                pause = 0.002 if silent_since else min(_TICK, max(deadline - time.monotonic(), 0))
                if (reply := self._replies.get(timeout=pause)) is not None:
                    return reply
                silent_since = time.monotonic()
            code = self._process.exit_code()
            if code is not None or (silent_since and time.monotonic() > silent_since + 10):
                raise self._death(stage, code)
            if progress and progress.exists():
                progress.unlink()
                deadline = time.monotonic() + timeout
            if time.monotonic() >= deadline and not silent_since:
                words = f"Stage '{stage}' took more than {timeout:g} s."
                raise self._ended(Failure(stage, "timeout", (words,)))
            if (used := self._memory()) > self._launcher.memory_limit:
                words = f"Stopped at {used / 2**30:.1f} GiB, as the host was about to run out of memory."
                raise self._ended(Failure(stage, "memory", (words,)))
        self.close()
        raise Stopped

    def _memory(self) -> int:
        try:
            used = psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0
        self._launcher.peak_memory = max(self._launcher.peak_memory, used)
        return used

    def _death(self, stage: Stage, code: int | None) -> Failed:
        name = {-each.value: each.name for each in signal.Signals}.get(code or 0, "")
        how = "vanished" if code is None else f"exited with code {code}"
        if name:
            how = f"was killed by {name}"
        with self._log.open("rb") as file:
            file.seek(max(self._offset, self._log.stat().st_size - 8192))
            said = file.read().decode(errors="replace").split("Fatal Python error")[0].strip().splitlines()
        last = [line for line in said[-3:] if not line.startswith(("[W]", "#"))]
        words = f"The process {how} during stage '{stage}'."
        return self._ended(Failure(stage, "crashed", (words, *last), name))

    def _ended(self, failure: Failure) -> Failed:
        self.close()
        with self._log.open("a", encoding="utf-8") as file:
            print(f"# {failure.messages[0]}", file=file)
        return Failed(failure, fatal=True)

    def close(self) -> None:
        """Kills its whole process group."""
        if self._closed:
            return
        self._closed = self.spent = True
        self.kill()
        self._process.release()
        with contextlib.suppress(OSError):
            self._process.requests.close()

    def kill(self) -> None:
        """From any thread. A call that is under way fails."""
        with contextlib.suppress(OSError, psutil.Error):
            if hasattr(os, "killpg"):
                os.killpg(self.pid, signal.SIGKILL)
            else:
                process = psutil.Process(self.pid)
                for each in (process, *process.children(recursive=True)):
                    each.kill()

    def __enter__(self) -> Worker[S]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
