"""A TensorRT that this Python cannot see, and the commands that install one. The parent may import this."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

_LIBRARIES = (f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/local/lib")
_TOOLS = "/usr/src/tensorrt/bin"
_JETSON = Path("/etc/nv_tegra_release")
_CORES = Path("/sys/devices/system/cpu")


def is_jetson() -> bool:
    return _JETSON.exists() or "tegra" in platform.release()


def offline_cores() -> str:
    """A warning with its remedy, if a Jetson's power mode has turned cores off."""
    if not is_jetson() or (_CORES / "online").read_text() == (_CORES / "present").read_text():
        return ""
    return (
        "Some cores of this Jetson are offline, which can make ONNX Runtime abort. Choose a power mode "
        "with all of them from /etc/nvpmodel.conf, and run: sudo nvpmodel -m MODE"
    )


def driver_cuda() -> int | None:
    """The major version of CUDA that the driver serves."""
    try:
        said = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"CUDA (?:UMD )?Version *: *(\d+)", said)
    return int(found[1]) if found else None


def _line(*words: str) -> str:
    """Double quotes serve both POSIX shells and Windows."""
    return " ".join(word if re.fullmatch(r"[\w./\\:=-]+", word) else f'"{word}"' for word in words)


def quote(word: str) -> str:
    """For this platform's shell. To cmd.exe, single quotes are part of the word."""
    return _line(word) if sys.platform == "win32" else shlex.quote(word)


def pip(verb: str, *packages: str) -> str:
    """For this very environment, whether or not it is activated."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return _line("uv", "pip", verb, "--python", sys.executable, *packages)
    return _line(sys.executable, "-m", "pip", verb, *(["-y"] if verb == "uninstall" else []), *packages)


def _in_base_python() -> Path | None:
    folders = site.getsitepackages([sys.base_prefix]) if sys.prefix != sys.base_prefix else []
    return next((path for each in folders if (path := Path(each, "tensorrt")).is_dir()), None)


def _library() -> Path | None:
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)), *_LIBRARIES]
    return next((path.resolve() for each in folders for path in Path(each).glob("libnvinfer.so*")), None)


def tensorrt_remedy() -> str:
    """The command that lets this environment import mainline TensorRT: the system's own release, if it has one."""
    if _in_base_python():
        python = getattr(sys, "_base_executable", "python3")
        return _line(python, "-m", "venv", "--system-site-packages", "--without-pip", sys.prefix)
    # NVIDIA's wheels do not serve a Jetson, and JetPack's bindings are for the system's Python alone.
    if is_jetson():
        return (
            "sudo apt install python3-libnvinfer && /usr/bin/python3 -m venv --system-site-packages ~/shapesweep-env"
            "  # then install shapesweep there"
        )
    found = re.search(r"\.so\.((\d+)\.\d+)", str(_library()))
    cuda = driver_cuda()
    old_driver = cuda in (11, 12) and (not found or int(found[2]) >= 10)  # TensorRT 8 has one package.
    package = f"tensorrt-cu{cuda}" if old_driver else "tensorrt"
    return pip("install", f"{package}=={found[1]}.*" if found else package)


def hidden_tensorrt() -> str:
    """A warning with its remedy, if the machine has mainline TensorRT and this Python cannot import it."""
    if importlib.util.find_spec("tensorrt"):
        return ""
    found = _in_base_python() or _library() or shutil.which("trtexec") or shutil.which("trtexec", path=_TOOLS)
    if not found:
        return ""
    return (
        f"This machine has TensorRT ({found}), but this Python cannot import it. Results from TensorRT-RTX "
        f"do not carry over to it. To sweep your own TensorRT, run: {tensorrt_remedy()}"
    )
