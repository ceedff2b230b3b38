"""1,000 trials, with a tenth of the workers killed at random and the parent killed three times."""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import shapesweep
from benchmarks.common import SHAPESWEEP, model

TRIALS = 1000


def attempts(journal: Path) -> int:
    return journal.read_bytes().count(b'"type":"attempt"') if journal.exists() else 0


def harass(
    command: list[str], environment: dict[str, str], journal: Path, until: int, rng: random.Random
) -> Counter:
    """Runs a sweep, killing workers, and kills it too once the journal has `until` attempts."""
    counts: Counter[str] = Counter()
    log = journal.parent.with_suffix(".log")
    with log.open("w") as file:
        parent = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=file)
    seen: set[int] = set()
    checked = 0.0
    while parent.poll() is None:
        with suppress(psutil.Error):
            for worker in (each for each in parent.children(recursive=True) if each.ppid() != parent.pid):
                if worker.pid not in seen:
                    seen.add(worker.pid)
                    counts["workers"] += 1
                    if attempts(journal) and rng.random() < 0.1:
                        worker.send_signal(rng.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT]))
                        counts["workers killed"] += 1
        if time.monotonic() > checked + 0.5:
            checked = time.monotonic()
            if attempts(journal) >= until:
                parent.kill()
                counts["parents killed"] += 1
        time.sleep(0.01)
    assert parent.wait() in (0, -signal.SIGKILL), log.read_text()[-2000:]
    return counts


def main(folder: Path) -> None:
    out, temporary, rng = folder / "run", folder / "tmp", random.Random(0)
    temporary.mkdir()
    plan = ["--min", "1x3x8x8", "--max", "4x3x32x32", "--grid", "full", "--precision", "fp32", "--build-only"]
    command = [*SHAPESWEEP, "run", str(model("dims_minus_one", folder)), *plan, "--out", str(out)]
    environment = {**os.environ, "TMPDIR": str(temporary)}
    counts: Counter[str] = Counter()
    for until in (250, 500, 750, 10 * TRIALS):
        counts += harass(command, environment, out / "journal.jsonl", until, rng)
    time.sleep(1)
    trials = shapesweep.load(out).trials
    records = [
        json.loads(line) for line in (out / "journal.jsonl").read_text().splitlines() if line.endswith("}")
    ]
    built = Counter(each["trial"] for each in records if each["type"] == "attempt" and "failure" not in each)
    alive = [
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get("TMPDIR") == str(temporary)
    ]
    litter = [*temporary.iterdir(), *(each for each in out.glob(".*") if each.name != ".lock")]
    print(dict(counts), trials.status.value_counts().to_dict(), f"{trials.flaky.sum()} flaky")
    print(f"{len(trials)} rows, {len(trials.drop_duplicates(['min', 'opt', 'max']))} profiles")
    print(
        f"built twice: {sum(n > 1 for n in built.values())}; processes left: {len(alive)}; files left: {litter}"
    )
    assert len(trials) == len(trials.drop_duplicates(["min", "opt", "max"])) == TRIALS
    assert max(built.values()) == 1 and not alive and not litter


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
