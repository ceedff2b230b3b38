"""Sweeps full-size public models with no flags but their shapes, and checks the answers.

    pip install torch transformers onnx
    python benchmarks/public_models.py FOLDER [minilm resnet dinov2 gpt2] [--fetch-only]

Models that are already in FOLDER are kept, so one environment can export them and another sweep them.
Each sweep starts afresh in FOLDER/results. The exit code is 1 if any answer is wrong.
"""

from __future__ import annotations

import argparse
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapesweep.shapes.safe import SafeRanges

Axes = Mapping[str, Mapping[int, str]]


def download(repository: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)


def trace(
    model: Any, call: Callable[..., Any], example: tuple[Any, ...], inputs: Axes, outputs: Axes, path: Path
) -> None:
    """Exports `call`, which runs `model` on flat tensors."""
    import torch

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return call(*tensors)

    with torch.no_grad():
        torch.onnx.export(
            Flat().eval(),
            example,
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={**inputs, **outputs},
            opset_version=18,
            dynamo=False,
        )


def export_vision(repository: str, loader: str, outputs: Axes, path: Path) -> None:
    import torch
    import transformers

    model = getattr(transformers, loader).from_pretrained(repository)
    inputs = {"pixel_values": {0: "batch_size", 2: "height", 3: "width"}}

    def call(pixels: Any) -> tuple[Any, ...]:
        result = model(pixels)
        return tuple(result[name] for name in outputs)

    trace(model, call, (torch.rand(2, 3, 224, 224),), inputs, outputs, path)


def export_decoder(repository: str, path: Path) -> None:
    """Nothing in the file says that the mask is as long as the cache and the new tokens together."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager")
    config = model.config
    slots = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    tokens = {0: "batch_size", 1: "sequence_length"}
    inputs = {
        "input_ids": tokens,
        "attention_mask": {0: "batch_size", 1: "total_sequence_length"},
        "position_ids": tokens,
        **{f"past_key_values.{slot}": {0: "batch_size", 2: "past_sequence_length"} for slot in slots},
    }
    outputs = {
        "logits": tokens,
        **{f"present.{slot}": {0: "batch_size", 2: "total_sequence_length"} for slot in slots},
    }

    def call(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return (logits, *(tensor for each in cache.layers for tensor in (each.keys, each.values)))

    batch, new, old = 2, 3, 5
    example = (
        torch.randint(config.vocab_size, (batch, new)),
        torch.ones(batch, old + new, dtype=torch.int64),
        torch.arange(old, old + new).repeat(batch, 1),
        *(torch.rand(batch, config.n_head, old, config.n_embd // config.n_head) for _ in slots),
    )
    trace(model, call, example, inputs, outputs, path)


def stops_at_512(safe: SafeRanges) -> bool:
    rule = safe.model_rule
    stated = rule is not None and list(map(str, rule.conditions)) == ["sequence_length is at most 512"]
    return stated and bool(safe.check("8x512")) and safe.check("1x513").verdict == "unsafe"


def ties_the_mask(safe: SafeRanges) -> bool:
    """A longer mask is not judged: some exports refuse it, and those of transformers 5 ignore the excess."""
    if not any(tie.axis == "total_sequence_length" for tie in safe.signature.ties):
        return False

    def usable(new: int, old: int, total: int) -> bool:
        tokens = f"input_ids:2x{new},position_ids:2x{new}"
        return bool(safe.check(f"{tokens},attention_mask:2x{total},past_key_values.*:2x12x{old}x64"))

    steps = ((1, 63), (4, 8), (13, 37), (16, 64))
    return all(usable(new, old, new + old) and not usable(new, old, new + old - 1) for new, old in steps)


@dataclass(frozen=True)
class Case:
    """`is_right` judges the sweep's answer, which `expected` puts in words."""

    fetch: Callable[[Path], None]
    largest: str
    expected: str
    is_right: Callable[[SafeRanges], bool]


CASES = {
    "minilm": Case(
        partial(download, "Xenova/all-MiniLM-L6-v2"), "8x1024", "the limit of 512 is found", stops_at_512
    ),
    "resnet": Case(
        partial(
            export_vision,
            "microsoft/resnet-50",
            "AutoModelForImageClassification",
            {"logits": {0: "batch_size"}},
        ),
        "4x3x256x256",
        "4x3x256x256 and 1x3x224x224 are usable",
        lambda safe: all(map(safe.check, ("4x3x256x256", "1x3x224x224"))),
    ),
    "dinov2": Case(
        partial(
            export_vision,
            "facebook/dinov2-small",
            "AutoModel",
            {"last_hidden_state": {0: "batch_size", 1: "sequence_length"}},
        ),
        "2x3x224x224",
        "2x3x224x224 and 1x3x112x168 are usable",
        lambda safe: all(map(safe.check, ("2x3x224x224", "1x3x112x168"))),
    ),
    "gpt2": Case(
        partial(export_decoder, "distilbert/distilgpt2"),
        "input_ids:2x16,position_ids:2x16,attention_mask:2x80,past_key_values.*:2x12x64x64",
        "the mask must cover past + sequence",
        ties_the_mask,
    ),
}


def fetch(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        print(f"Fetching {path}", file=sys.stderr)
        unfinished = path.with_suffix(".partial")
        try:
            CASES[name].fetch(unfinished)
        except ModuleNotFoundError as error:
            sys.exit(f"Fetching {name} needs {error.name}. Run: pip install torch transformers onnx")
        unfinished.replace(path)
    return path


def measure(command: list[str]) -> tuple[int, float, int]:
    """The exit code, seconds, and peak resident bytes of the process itself, sampled 20 times a second."""
    import psutil

    start, peak = time.monotonic(), 0
    # The operating system's own peak for a child would include the workers that it waited for.
    with subprocess.Popen(command) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                peak = max(peak, watched.memory_info().rss)
            except psutil.NoSuchProcess:
                break
            time.sleep(0.05)
    return process.returncode, time.monotonic() - start, peak


def sweep(name: str, model: Path) -> tuple[bool, list[str]]:
    """Whether the answer is right, and the model's row of the table."""
    import shapesweep

    case, out = CASES[name], model.parent / "results" / name
    if (out / "journal.jsonl").exists():
        shutil.rmtree(out)  # A resumed sweep would take no time.
    command = ["shapesweep", "run", str(model), "--max", case.largest, "--out", str(out)]
    print(f"\n$ {shlex.join(command)}", flush=True)
    code, seconds, peak = measure([sys.executable, "-m", *command])
    result = shapesweep.load(out) if code in (0, 1) and (out / "safe.json").exists() else None
    right = code == 0 and result is not None and case.is_right(result.safe)
    statuses = result.trials["status"].value_counts().items() if result else ()
    return right, [
        name,
        f"{model.stat().st_size / 2**20:.0f}",
        str(code),
        ", ".join(f"{count} {status}" for status, count in statuses if count),
        f"{seconds:.0f}",
        f"{peak / 2**20:.0f}",
        f"{'yes' if right else 'NO'}: {case.expected}",
    ]


def table(rows: list[list[str]]) -> str:
    rows = [["model", "file MiB", "exit", "trials", "wall s", "parent peak MiB", "as expected"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models and results are kept")
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--fetch-only", action="store_true", help="download and export, but do not sweep")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.models if name not in CASES]:
        parser.error(f"no model is called '{unknown[0]}'; choose from {', '.join(CASES)}")
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot create {arguments.folder}: {error.strerror}")
    models = {name: fetch(name, arguments.folder) for name in arguments.models or CASES}
    if arguments.fetch_only:
        return 0
    results = [sweep(name, model) for name, model in models.items()]
    print(f"\n{table([row for _, row in results])}")
    return 0 if all(right for right, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
