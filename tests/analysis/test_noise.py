"""The judge on arrays: noise passes, and faults do not, whatever their channel's scale."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapesweep.analysis import noise, repeats, verdicts
from shapesweep.analysis.arithmetic import ARITHMETICS
from shapesweep.analysis.gates import Gate, borrowed, needed
from shapesweep.analysis.matching import Expected
from shapesweep.shapes import cases
from shapesweep.store.sweeps import Cost, Tolerances
from shapesweep.store.trials import Measurement, Probe
from tests.synthetic import attempt_of, plan_of, space_of

GATE = Gate(Tolerances(), "fp32")


def head(seed, jitter=0.0, shape=(2, 8, 300), data=0):
    """Four channels of pixels and four of small probabilities. `jitter` is an error in the logits."""
    logits = np.random.default_rng(data).normal(size=shape) + jitter * np.random.default_rng(seed).normal(
        size=shape
    )
    return np.concatenate([320 + 100 * logits[:, :4], 1 / (1 + np.exp(9 - logits[:, 4:]))], 1).astype(
        np.float32
    )


def judged(got, make=head, jitter=1e-3, atol=0.0):
    expected = Expected({"y": make(0)}, batch=2)
    draws = [{"y": make(seed, jitter)} for seed in (1, 2)]
    known = noise.estimate(expected, draws, [{"y": make(0, data=1)}], ARITHMETICS["tf32"], 0.01)
    return noise.compare({"y": got}, expected, known, 0.01, atol)[0]


@given(st.integers(3, 10**6), st.sampled_from([1e-4, 1e-3, 1e-2]))
def test_an_engine_with_three_times_the_noise_passes(seed, jitter):
    assert GATE.output_status(judged(head(seed, 3 * jitter), jitter=jitter)) == "verified"


@given(st.integers(3, 10**6))
def test_a_noise_of_many_parts_gets_a_tighter_gate_than_one_that_a_single_part_rules(seed):
    def swaying(seed, jitter=0.0, data=0):
        return head(0, data=data) * np.float32(1 + jitter * (-1) ** seed)

    def statuses(make):
        return [GATE.output_status(judged(make(seed, times * 1e-3), make)) for times in (5, 8, 11)]

    assert statuses(head) == ["verified", "inaccurate", "inaccurate"]
    assert statuses(swaying) == ["verified", "verified", "inaccurate"]


@given(st.integers(0, 7), st.sampled_from([0, 0.9, 1.1]))
def test_a_wrong_channel_is_named(channel, factor):
    got = head(3, 1e-3)
    got[:, channel] *= factor
    found = judged(got)
    assert (GATE.output_status(found), found.channel) == ("inaccurate", f"channel {channel} of axis 1")
    assert needed(found) == pytest.approx(abs(1 - factor), rel=0.2) or channel < 4


def test_a_tolerance_replaces_the_noise_gate_and_still_sees_channels():
    def status(got, tolerance):
        return Gate(Tolerances(tolerance), "fp32").output_status(judged(got))

    assert GATE.output_status(judged(head(0) * 1.015)) == "inaccurate"
    assert status(head(0) * 1.015, 0.02) == "verified"
    assert status(head(3, 1e-3), 1e-5) == "inaccurate"
    assert status(head(0) * np.float32([[1]] * 4 + [[0]] * 4), 0.02) == "inaccurate"


def test_atol_forgives_small_channels_and_not_large_ones():
    dead = head(3, 1e-3) * np.float32([[1]] * 4 + [[0]] * 4)
    assert GATE.output_status(judged(dead, atol=0.1)) == "verified"
    assert GATE.output_status(judged(dead + 30, atol=0.1)) == "inaccurate"
    assert Gate(Tolerances(atol=1e4), "fp32").output_status(judged(dead)) == "inconclusive"


def test_a_check_that_could_not_fail_is_inconclusive():
    def deaf(seed, jitter=0.0, data=0):
        return head(seed, jitter)

    assert judged(head(0), deaf).blind == "unresponsive"
    assert judged(head(3, 3.0), jitter=3.0).blind == "chaotic"
    assert GATE.output_status(judged(head(0), deaf)) == "inconclusive"
    assert GATE.output_status(judged(head(0) * 2, deaf)) == "inaccurate"


def test_a_channel_too_small_for_the_format_adds_nothing_to_the_spread():
    def spread(size):
        want = head(0) * np.float32([[1]] * 7 + [[0]]) + np.float32([[0]] * 7 + [[size]])
        got = {"y": want * np.float32([[1]] * 7 + [[0]])}
        floor = ARITHMETICS["fp16"].absolute
        return noise.compare(got, Expected({"y": want}, batch=2), {}, 0.03, floor=floor)[0].spread

    assert (spread(1e-8), spread(1e-6)) == (0, 1)


def test_borrowed_noise_passes_only_what_is_plainly_right():
    def plain(got):
        return noise.compare({"y": got}, Expected({"y": head(0)}, batch=2), {}, 0.01)[0]

    usual = plain(head(1, 1e-3))
    cost = Cost("y", usual.error, usual.error, usual.peak, usual.spread)
    assert GATE.output_status(borrowed(plain(head(2, 2e-3)), cost, 0.01)) == "verified"
    assert borrowed(plain(head(0) * np.float32([[1]] * 7 + [[0.9]])), cost, 0.01) is None
    assert borrowed(plain(head(0)), replace(cost, blind="unresponsive"), 0.01) is None


def drawn(size, *excesses, **fields):
    return [
        Probe((size,), f"#{draw}" * bool(draw), (Measurement("y", noise=1e-3, excess=excess, **fields),))
        for draw, excess in enumerate(excesses)
    ]


def chaotic(size, *nonfinite):
    return [
        Probe((size,), f"#{draw}" * bool(draw), (Measurement("y", nonfinite=count, blind="chaotic"),))
        for draw, count in enumerate(nonfinite)
    ]


def test_nans_that_come_with_the_data_are_not_blamed_on_sizes_where_numbers_cannot_be_judged():
    assert repeats.read([chaotic(12, 9, 0, 0) + chaotic(13, 9, 0, 0)], GATE).erratic
    assert not repeats.read([chaotic(12, 9, 9) + chaotic(13, 9, 9) + chaotic(14, 0)], GATE).erratic


RIGHT = [probe for size in range(20) for probe in drawn(size, 0.2)]


@pytest.mark.parametrize(
    ("probes", "excused", "erratic"),
    [
        (drawn(30, 1.5, 0.3), 1, False),
        (drawn(30, 50, 0.3, jumpy=True), 1, False),
        (drawn(30, 1.5, 1.5, 1.5), 0, False),
        (drawn(30, 50, 50), 0, False),
        (drawn(30, 50, 0.3), 0, False),
        (drawn(30, 50, 0.3) + drawn(31, 50, 0.3), 0, True),
        (drawn(30, 50, 0.3) + drawn(31, 50, 50) + drawn(32, 50, 50), 0, False),
        ([probe for size in range(30, 40) for probe in drawn(size, 1.2, 0.9)], 0, True),
        (drawn(30, 0.9, 1.2, 0.9, 1.2, 0.9, 0.9, 0.9, 0.9), 2, False),
        (drawn(30, 0.9, 1.2, 0.9, 1.2, 0.9, 1.2, 0.9, 0.9), 0, False),
        (drawn(30, 0.9, 50, 0.9, 50, 0.9, 50, 0.9, 0.9, jumpy=True), 3, False),
    ],
    ids=[
        *("barely", "tipped", "always barely", "always", "once", "by data", "at a threshold", "often barely"),
        *("twice at one shape", "often at one shape", "often tipped at one shape"),
    ],
)
def test_fresh_data_tells_chance_from_a_fault(probes, excused, erratic):
    found = repeats.read([RIGHT + probes], GATE)
    assert (len(found.excused), found.erratic) == (excused, erratic)


@pytest.mark.parametrize(
    ("here", "excused"),
    [
        (drawn(30, 1.1, 0.9) + drawn(30, 1.1), 1),
        (drawn(30, 1.1, 0.9) + drawn(30, 0.9), 0),
        (drawn(30, 1.1, 0.9), 0),
        (drawn(30, 1.1, 1.1, 1.1), 0),
        (drawn(30, 2, 0.3)[1:] + drawn(30, 2) + drawn(30, 2), 0),
        (drawn(30, 50, 0.9) + drawn(30, 50), 0),
        (drawn(30, 50, 0.9, jumpy=True) + drawn(30, 50, jumpy=True), 0),
    ],
    ids=["barely", "right again", "not repeated", "always barely", "spoiled", "far off", "behind a choice"],
)
def test_chance_is_judged_on_the_context_that_went_wrong(here, excused):
    """The same data passed on another context, whose kernels may round less."""
    found = repeats.read([RIGHT + drawn(30, 0.4), here], GATE)
    assert (len(found.excused), found.erratic) == (excused, False)


@pytest.mark.parametrize(("elsewhere", "excused"), [(2.3e-3, 1), (8e-4, 0), (1e-6, 0)])
def test_a_context_that_is_much_further_off_than_another_is_not_excused(elsewhere, excused):
    here = drawn(30, 1.01, 0.9, error=8.3e-3) + drawn(30, 1.01, error=8.3e-3)
    assert len(repeats.read([RIGHT + drawn(30, 0.4, error=elsewhere), here], GATE).excused) == excused


def test_an_output_that_is_not_judged_does_not_cancel_the_excuse():
    def beside(probes):
        aux = Measurement("aux", noise=1e-3, excess=50)
        return [replace(each, measurements=(*each.measurements, aux)) for each in probes]

    contexts = [RIGHT + beside(drawn(30, 0.4)), beside(drawn(30, 1.1, 0.9) + drawn(30, 1.1))]
    gate = replace(GATE, tolerances=Tolerances(ignored=("aux",)))
    assert repeats.read(contexts, gate).excused == {((30,), "")}


def test_each_attempt_has_contexts_of_its_own():
    made = RIGHT + drawn(30, 0.4), drawn(30, 1.1, 0.9) + drawn(30, 1.1)
    attempts = [replace(attempt_of("t", 0, 40), probes=tuple(probes)) for probes in made]
    plan = plan_of(space_of(n=(0, 40)))
    plan = replace(plan, lanes=(replace(plan.lanes[0], arithmetic="fp32"),))
    assert verdicts.judge(attempts, plan).status == "verified"


@pytest.mark.parametrize(
    ("shapes", "padded", "whole", "erratic"),
    [(20, 9, 0, True), (7, 2, 2, False), (7, 3, 3, True)],
)
def test_a_shape_counts_once_though_it_is_run_padded_and_whole(shapes, padded, whole, erratic):
    """That many of the shapes are barely wrong in each way."""
    probes = []
    for size in range(shapes):
        probes += drawn(size, 1.4, 0.2) if size < padded else drawn(size, 0.2)
        again = drawn(size, 1.4, 0.2) if size < whole else drawn(size, 0.2)
        probes += [replace(each, case=cases.unpadded(each.case)) for each in again]
    assert repeats.read([probes], GATE).erratic == erratic
