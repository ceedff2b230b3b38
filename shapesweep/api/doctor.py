"""What really works on this machine, found by trying each thing in a worker."""

from __future__ import annotations

import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shapesweep import backends
from shapesweep.backends import system
from shapesweep.backends.protocol import BuildOptions
from shapesweep.errors import MachineError, NotInstalled
from shapesweep.isolation.environment import environment
from shapesweep.isolation.host import Host
from shapesweep.judge import causes
from shapesweep.sweep import lanes

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_RTX_FOR_CUDA_13 = ("tensorrt-rtx", *(f"tensorrt-rtx-cu13{part}" for part in ("", "-libs", "-bindings")))


def doctor(self_test: bool = False) -> dict[str, Any]:
    """With `self_test`, small models with known answers also go through each path of the TensorRT adapter."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(1) as beside,
        closing(Host(Path(folder), timeout=300)) as host,
    ):
        testing = beside.submit(_self_test, host) if self_test else None
        cuda = system.driver_cuda()
        found = [_backend(host, name, BuildOptions(), cuda) for name in backends.names()]
        on_gpu = _backend(host, "onnxruntime", BuildOptions(target="cuda"), cuda)
        while testing and not testing.done():  # On Windows, Ctrl-C cannot break into a wait.
            wait([testing], 0.2)
        tested = {"self_test": testing.result()} if testing else {}
    on_cpu = next(each for each in found if each["name"] == "onnxruntime")
    problems = [system.hidden_tensorrt(), _clash(), "" if on_cpu["runs"] else system.offline_cores()]
    return {
        "backends": found,
        "gpu": next((each["gpu"] for each in (*found, on_gpu) if each["gpu"]), None),
        "reference": {
            "cpu": on_cpu["runs"],
            "cuda": on_gpu["runs"],
            "cuda_problem": (on_gpu["problem"] or "").replace("--target", "--reference") or None,
            "cuda_remedy": on_gpu["remedy"],
        },
        "environment": environment(),
        "problems": list(filter(None, problems)),
        **tested,
    }


def _self_test(host: Host) -> dict[str, Any]:
    from shapesweep.api import self_test

    try:
        return self_test.run(host)
    except MachineError as error:
        start = {"check": "start", "result": self_test.FAIL, "seconds": 0.0, "detail": str(error)}
        return {"backend": None, "failed": 1, "checks": [start]}


def _homes(package: str) -> set[str]:
    """The folders in which a package is installed."""
    return {str(each.locate_file("")) for each in metadata.distributions(name=package)}


def _clash() -> str:
    """A warning if both ONNX Runtime packages share a folder. One in a venv may shadow the system's."""
    if not set.intersection(*map(_homes, _RUNTIMES)):
        return ""
    return (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run: "
        f"{system.pip('uninstall', *_RUNTIMES)} && {system.pip('install', 'onnxruntime-gpu')}"
    )


def _remedy(name: str, missing: bool, problem: str, cuda: int | None) -> str | None:
    """A command, for a backend that is `missing` or has this `problem`, where the driver serves that `cuda`."""
    if name == "tensorrt":
        wanted = cuda or system.is_jetson() or system.hidden_tensorrt()
        return system.tensorrt_remedy() if wanted and not find_spec("tensorrt") else None
    if name == "tvm":
        return system.pip("install", "apache-tvm") if missing else None
    if platform.machine() not in ("x86_64", "AMD64") or sys.platform == "darwin":
        return None  # The packages below are not made for it.
    if name == "onnxruntime":
        if not cuda or cuda < 12 or not _homes("onnxruntime-gpu"):
            return None
        return system.pip("install", "onnxruntime-gpu[cuda,cudnn]" + ("<1.27" if cuda == 12 else ""))
    older = "<1.7" if causes.classify(problem) == "gpu_refused" else ""
    if cuda == 12 and (missing or older or _homes("tensorrt-rtx-cu13")):
        # The packages for the two CUDAs share their folders.
        others = [each for each in _RTX_FOR_CUDA_13 if _homes(each)]
        install = system.pip("install", f"tensorrt-rtx-cu12{older}", "cuda-bindings<13")
        return f"{system.pip('uninstall', *others)} && {install}" if others else install
    return system.pip("install", f"tensorrt-rtx{older}") if missing or older else None


def _backend(host: Host, name: str, options: BuildOptions, cuda: int | None) -> dict[str, Any]:
    try:
        can = lanes.describe(host, name, options)
        stage, problem = lanes.try_trivial(host, lanes.Available(name, can), options)
    except MachineError as error:
        remedy = _remedy(name, isinstance(error, NotInstalled), str(error), cuda)
        entry = {"name": name, "version": None, "builds": False, "runs": False, "gpu": None}
        return {**entry, "problem": str(error), "remedy": remedy}
    return {
        "name": name,
        "version": can.version,
        "builds": stage not in ("start", "parse", "build"),
        "runs": not problem,
        "gpu": can.gpu or None,
        "precisions": [name for name, each in can.precisions.items() if each.typing],
        "problem": problem or None,
        "remedy": _remedy(name, False, problem, cuda) if problem else None,
    }
