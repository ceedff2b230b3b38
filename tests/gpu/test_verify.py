"""`verify` on engines that Polygraphy built, and `ship` where engines run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shapesweep
from benchmarks.common import POLYGRAPHY
from tests.support import sweep

pytestmark = pytest.mark.gpu


def by_polygraphy(path, *profiles):
    flags = [
        word
        for each in profiles
        for end, shape in zip(("min", "opt", "max"), each, strict=True)
        for word in (f"--trt-{end}-shapes", f"x:{shape}".replace(" ", ""))
    ]
    command = [*POLYGRAPHY, "convert", path, "--convert-to", "trt", "-o", "their.engine", *flags]
    subprocess.run(command, check=True, env={**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": "1"})
    return "their.engine"


def verified(path, engine, **options):
    result = shapesweep.verify(
        path, engine, backend="tensorrt-rtx", probe_budget=1, progress=False, **options
    )
    print(result)
    return result


def test_a_right_engine_passes_in_each_profile_and_another_model_is_refused(model):
    small, large = (
        [[1, 3, 16, 16], [1, 3, 32, 32], [2, 3, 48, 48]],
        [[2, 3, 64, 64], [4, 3, 96, 96], [4, 3, 128, 128]],
    )
    result = verified(
        model("first_shape"), engine := by_polygraphy(model("first_shape"), small, small, large)
    )
    assert result.ok and list(result.trials.status) == ["verified"] * 2
    assert [result.safe.check(shape).verdict for shape in ("1x3x20x40", "3x3x70x99", "1x3x99x99")] == [
        "safe",
        "safe",
        "unknown",
    ]
    with pytest.raises(shapesweep.UsageError, match="was not built from"):
        verified(model("bucketed_tokens"), engine)


def test_an_engine_with_an_ultralytics_header_passes(model):
    engine = Path(by_polygraphy(model("first_shape"), [[1, 3, 16, 16], [1, 3, 32, 32], [2, 3, 48, 48]]))
    header = json.dumps({"author": "Ultralytics", "stride": 32, "names": {0: "person"}}).encode()
    engine.write_bytes(len(header).to_bytes(4, "little", signed=True) + header + engine.read_bytes())
    result = verified(model("first_shape"), engine)
    assert result.ok and list(result.trials.status) == ["verified"]


def test_a_harmful_first_shape_fails(model):
    engine = by_polygraphy(model("first_shape"), [[1, 3, 8, 8], [4, 3, 128, 128], [4, 3, 128, 128]])
    result = verified(model("first_shape"), engine)
    assert not result.ok and list(result.trials.cause) == ["call_order"]


def test_wrong_rows_beyond_opt_fail(model):
    engine = by_polygraphy(model("if_flag_resize"), [[1, 1, 64, 64], [2, 1, 64, 64], [8, 1, 64, 64]])
    result = verified(model("if_flag_resize"), engine)
    assert not result.ok and list(result.trials.status) == ["inaccurate"]


def test_a_joint_engine_is_probed_across_switches_and_its_example_runs(model):
    result = sweep(model("bucketed_tokens"), dim=["batch=1..4", "seq=64,128"], grid="exact", probes=2)
    shipped = shapesweep.ship(result, "served", progress=False)
    print(shipped)
    (engine,) = shipped.engines
    assert (engine["status"], len(engine["profiles"]), engine["switches"]) == ("verified", 2, 12)
    assert "(4, 64, 8)" in subprocess.check_output([sys.executable, "served/example.py"], text=True)
