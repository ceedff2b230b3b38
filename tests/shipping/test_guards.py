"""Both guards, held to `check` on random shapes."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import shapesweep
from shapesweep.isolation import memory
from shapesweep.sweep.references import References
from tests.models.cases import Net
from tests.support import cli, save, sweep
from tests.sweep.test_coverage import LINE, scaled

pytestmark = pytest.mark.slow

ODD = 'in"put??/ \\ */ $x {0} \u00e9\n#7'
BUILT = {"build_only": True, "max_builds": 2}
MAIN = r"""
#include "guard.hpp"
#include <iostream>
int main() {
    if (false) shapesweep::check({{"input", {2, 3, 600, 600}}});
    for (std::size_t count; std::cin >> count;) {
        std::map<std::string, shapesweep::Shape> shapes;
        for (std::size_t n = 0; n < count; ++n) {
            const auto& input = shapesweep::detail::inputs[n];
            for (auto& size : shapes[input.name] = input.dims) std::cin >> size;
        }
        auto d = shapesweep::check(shapes);
        std::cout << d.ok << " " << d.verdict << " " << d.engine << " " << d.profile << " ";
        for (unsigned char each : d.reason) std::cout << int(each) << ",";
        std::cout << "\n";
    }
}
"""


def odd_names():
    g = Net()
    x = g.input(ODD, ["n", 1, 'h"\n'])
    g.output(
        g.Concat(x, g.Resize(g.MaxPool(x, kernel_shape=[2], strides=[2]), "", g.const([1, 1, 2])), axis=1), 3
    )
    model = g.model()
    model.graph.node[-2].name = ODD
    return save(model)


def one_wrong_length():
    wrong = scaled("wrong.onnx", LINE, lambda g, n, t, c: g.Equal(t, g.ints(17)))
    return sweep(
        wrong, reference_model=scaled("right.onnx", LINE), max="1x30x2", backend="onnxruntime", max_builds=30
    )


RUNS = {
    "period": lambda model: sweep(model("unet_concat"), max="4x4x48x48", **BUILT),
    "ties": lambda model: sweep(model("matting_renamed"), max="src:2x3x64x64,r1i:2x4x8x8", **BUILT),
    "decoder": lambda model: sweep(model("limited_decoder"), max="batch=2,seq=256,past=255", **BUILT),
    "builder": lambda model: sweep(model("pool_ceil_skip"), min="1x3x16x16", max="2x3x40x40", **BUILT),
    "exact": lambda model: sweep(
        model("bucketed_tokens"), dim=["batch=1..2", "seq=4,8"], grid="exact", build_only=True
    ),
    "failed shape": lambda model: one_wrong_length(),
    "odd names": lambda model: sweep(odd_names(), max={ODD: (2, 1, 20)}, **BUILT),
}


@pytest.mark.parametrize("name", RUNS)
def test_both_guards_say_what_check_says(model, name):
    result = RUNS[name](model)
    assert shapesweep.ship(result, "deploy", accept_built=True, progress=False).ok
    safe, rng, guard = result.safe, np.random.default_rng(0), runpy.run_path("deploy/guard.py")
    signature, asked = safe.signature, []
    for turn in range(600):
        sizes = signature.sizes(rng.integers(0, np.add(safe.envelope.box.max, 3)).tolist())
        for tie in signature.ties[: turn % 3 == 0]:
            sizes[tie.axis] = int(rng.integers(0, 4)) + sizes[tie.axis] * (turn % 2)
        asked.append({each.name: each.numbers(sizes) for each in signature.inputs})
    expected = [safe.check(each, accept_built=True) for each in asked]
    said = [guard["check"](each) for each in asked]
    assert [(bool(each), each.verdict) for each in said] == [(bool(each), each.verdict) for each in expected]
    assert [a.reason for a, b in zip(said, expected, strict=True) if b.rule == "model" and not b.tested] == [
        each.reason for each in expected if each.rule == "model" and not each.tested
    ]
    assert any(said) and not all(said) and len(Path("deploy/guard.py").read_text().splitlines()) < 260
    assert all(guard["check"](each.pad_to) for each in said if each.pad_to)
    assert [bool(each.pad_to) for each in said] == [bool(each.nearest) for each in expected]
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    Path("deploy/main.cpp").write_text(MAIN)
    subprocess.run(
        ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "main.cpp", "-o", "main"],
        cwd="deploy",
        check=True,
    )
    lines = "\n".join(" ".join(map(str, [len(each), *sum(each.values(), ())])) for each in asked)
    printed = subprocess.run(["deploy/main"], input=lines, capture_output=True, text=True, check=True).stdout
    codes = ["".join(f"{n}," for n in each.reason.encode()) for each in said]
    assert printed.splitlines() == [
        f"{bool(d):d} {d.verdict} {d.engine or ''} {d.profile if d else -1} {reason}"
        for d, reason in zip(said, codes, strict=True)
    ]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_guards_of_two_models_stay_apart_in_one_program(model):
    for name, most in (("wide", 64), ("narrow", 16)):
        result = sweep(
            model("first_shape"), max=f"1x3x{most}x{most}", build_only=True, max_builds=1, out=f"{name}-run"
        )
        shapesweep.ship(result, name, accept_built=True, progress=False)
        asking = f'bool {name}() {{ return shapesweep::check({{{{"x", {{1, 3, 32, 32}}}}}}).ok; }}'
        Path(f"{name}.cpp").write_text(f'#include "{name}/guard.hpp"\n{asking}\n')
    Path("main.cpp").write_text("bool wide(); bool narrow(); int main() { return 2 * wide() + narrow(); }\n")
    subprocess.run(
        ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "wide.cpp", "narrow.cpp", "main.cpp"], check=True
    )
    assert subprocess.run(["./a.out"]).returncode == 2


def test_an_array_for_a_shape_tensor_counts_by_its_values(model):
    result = sweep(model("shape_input_resize"), max="masks:2x4x16x16,orig_im_size:16x16", **BUILT)
    shapesweep.ship(result, "deploy", accept_built=True, progress=False)
    guard = runpy.run_path("deploy/guard.py")["check"]
    for size, usable in ((16, True), (9999, False)):
        shapes = {"masks": np.zeros((2, 4, 16, 16)), "orig_im_size": np.array([size, size])}
        assert bool(guard(shapes)) == result.safe.check(shapes).usable == usable


def by_flag(model, *profiles, **options):
    """Each is a least and a most batch, and a flag."""
    whole = [
        {"min": f"x:{low}x1x64x64", "max": f"x:{high}x1x64x64", "value": f"flag={flag}"}
        for low, high, flag in profiles
    ]
    return sweep(model("if_flag_resize"), profile=whole, precision="fp32", probes=3, **options)


def test_a_request_goes_only_to_a_profile_that_was_checked_with_its_flag(model):
    result = by_flag(model, (1, 4, 0), (1, 8, 1), backend="tensorrt-rtx", build_only=True)
    shapesweep.ship(result, "deploy", accept_built=True, progress=False)
    check = runpy.run_path("deploy/guard.py")["check"]
    asked = [(n, flag) for n in range(1, 9) for flag in (0, 1)]
    expected = [flag if flag or n <= 4 else None for n, flag in asked]
    assert [
        check({"x": np.zeros((n, 1, 64, 64)), "flag": np.array(bool(flag))}).profile for n, flag in asked
    ] == expected
    assert [check({"x": (n, 1, 64, 64)}, {"flag": [flag]}).profile for n, flag in asked] == expected
    assert check({"x": (3, 1, 64, 64)})[:1] == ("unknown",) and not check({"x": (3, 1, 64, 64)}).pad_to
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    calls = [f'{{{{"x", {{{n}, 1, 64, 64}}}}}}, {{{{"flag", {{{flag}}}}}}}' for n, flag in asked]
    lines = "".join(f'std::cout << shapesweep::check({each}).profile << " ";' for each in calls)
    Path("main.cpp").write_text(
        f'#include "deploy/guard.hpp"\n#include <iostream>\nint main() {{ {lines} }}\n'
    )
    subprocess.run(["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "main.cpp", "-o", "main"], check=True)
    assert subprocess.check_output(["./main"]).split() == [b"%d" % (-1 if n is None else n) for n in expected]


def test_a_profile_is_shipped_with_its_own_flag_when_the_one_before_it_failed(model):
    def net(name, factor):
        g = Net()
        x, flag = g.input("x", ["n", 1, 64, 64]), g.input("flag", [], TensorProto.BOOL)
        g.output(g.Mul(g.Tanh(x), g.Where(flag, g.const(factor), g.const(1.0))), 4)
        return save(g, name)

    options = {"backend": "onnxruntime", "reference_model": net("right.onnx", 2.0)}
    result = by_flag(lambda _: net("wrong.onnx", 3.0), (1, 4, 1), (1, 8, 0), **options)
    assert sorted(result.trials.status) == ["inaccurate", "verified"]
    assert shapesweep.ship(result, "deploy", progress=False).ok
    assert "(8, 1" in subprocess.check_output([sys.executable, "deploy/example.py"], text=True)


def test_profiles_that_differ_only_in_a_flag_are_refused(model):
    with pytest.raises(shapesweep.UsageError, match="--profile=0 and --profile=2 differ only"):
        by_flag(model, (1, 4, 0), (5, 8, 0), (1, 4, 1), backend="onnxruntime")


def by_both_guards(asked):
    """The verdicts on pairs of a shape of `x` and a `flag`, which may be None."""
    check = runpy.run_path("deploy/guard.py")["check"]
    said = [check({"x": shape}, {} if flag is None else {"flag": [flag]}).verdict for shape, flag in asked]
    if shutil.which("g++"):
        calls = (
            f'{{{{"x", {{{str(shape)[1:-1]}}}}}}}' + ("" if flag is None else f', {{{{"flag", {{{flag}}}}}}}')
            for shape, flag in asked
        )
        lines = "".join(f'std::cout << shapesweep::check({each}).verdict << " ";' for each in calls)
        Path("main.cpp").write_text(
            f'#include "deploy/guard.hpp"\n#include <iostream>\nint main() {{ {lines} }}\n'
        )
        subprocess.run(["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "main.cpp"], check=True)
        assert subprocess.check_output(["./a.out"], text=True).split() == said
    return said


def halved_if_flagged():
    g, (pairs, plain) = Net(), (Net(prefix="then_"), Net(prefix="else_"))
    x, flag = g.input("x", [1, "t", 16]), g.input("flag", [], TensorProto.BOOL)
    pairs.output(pairs.Reshape(pairs.Tanh(x), pairs.ints(1, -1, 32)), 3, "a")
    plain.output(plain.Sigmoid(x), 3, "b")
    g.output(g.If(flag, then_branch=pairs.graph(), else_branch=plain.graph()), 3)
    return save(g)


def test_a_profile_keeps_its_flag_when_only_ship_runs_the_engine():
    whole = [{"min": "x:1x2x16", "max": "x:1x20x16", "value": "flag=0"}]
    result = sweep(halved_if_flagged(), profile=whole, backend="onnxruntime", build_only=True)
    assert result.safe.check("x:1x8x16").verdict == "builds"
    assert shapesweep.ship(result, "deploy", progress=False).engines[0]["status"] == "verified"
    assert by_both_guards([((1, 8, 16), flag) for flag in (0, 1)]) == ["safe", "unknown"]


def test_the_guards_hold_a_flag_to_its_own_rule_and_to_what_was_checked():
    options, asked = {"max": "x:1x20x16", "backend": "onnxruntime", "max_builds": 1}, (0, 1, None)
    shapesweep.ship(sweep(halved_if_flagged(), **options), "deploy", progress=False)
    assert by_both_guards([((1, 7, 16), flag) for flag in asked]) == ["safe", "unsafe", "safe"]
    assert by_both_guards([((1, 8, 16), flag) for flag in asked]) == ["safe"] * 3
    result = sweep("model.onnx", value="flag=0", out="fixed", **options)
    shapesweep.ship(result, "deploy", progress=False)
    assert by_both_guards([((1, 8, 16), flag) for flag in asked]) == ["safe", "unknown", "safe"]
    assert "only with flag=0" in result.safe.check("x:1x8x16").reason
    assert "only with flag=0" in cli("ranges", "fixed").stdout


def test_the_guards_stop_where_the_shipped_engine_could_not_be_checked(monkeypatch):
    g = Net()
    g.output(g.Tanh(g.input("x", [1, "t", 16])), 3)
    result = sweep(save(g), max="1x200000x16", backend="onnxruntime", grid="exact", probes=3)
    assert result.safe.check("1x200000x16").verdict == "safe"
    start = References.__init__

    def short_of_memory(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(memory, "available", lambda: 2**25)
            start(*arguments)

    monkeypatch.setattr(References, "__init__", short_of_memory)
    assert "could not be checked" in shapesweep.ship(result, "deploy", progress=False).summary
    check = runpy.run_path("deploy/guard.py")["check"]
    assert [check({"x": (1, size, 16)}).verdict for size in (1, 200000)] == ["safe", "unknown"]
