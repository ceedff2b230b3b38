"""Learning rules from predicates, on a clock that ticks once a question."""

import zlib

import numpy as np
import pytest

from shapesweep.planning.scans import scan_sizes
from shapesweep.rules import fitting
from shapesweep.rules.learning import Learner
from shapesweep.shapes.space import as_points
from shapesweep.sweep.model_rules import answers
from tests.synthetic import space_of

LINE = space_of(n=(1, 700))
PLANE = space_of(h=(32, 704), w=(32, 704))
IMAGES = space_of(batch=(1, 8), h=(32, 704), w=(32, 704))


def learned(space, accepts, budget=3000):
    """The rule, and the shapes that were asked about."""
    asked = []

    def oracle(points):
        asked.extend(points)
        return [accepts(*point) for point in points]

    rule = Learner(space, oracle, budget, clock=lambda: len(asked)).learn([space.box.max])
    assert len(set(asked)) == len(asked)
    return rule, asked


def claims(space, rule):
    """What the rule says of shapes drawn with another seed."""
    return {p: rule.accepts(p, space.signature.sizes(p)) for p in as_points(space.sample(most=1500, seed=99))}


@pytest.mark.parametrize(
    ("space", "accepts", "words"),
    [
        (LINE, lambda n: True, []),
        (LINE, lambda n: 17 <= n <= 512, ["n is at least 17", "n is at most 512"]),
        (LINE, lambda n: n == 197, ["n is exactly 197"]),
        (LINE, lambda n: n == 1, ["n is at most 1"]),
        (LINE, lambda n: n % 14 == 0, ["n is a multiple of 14"]),
        (LINE, lambda n: n % 6 == 1, ["n is 1 more than a multiple of 6"]),
        (LINE, lambda n: n % 8 != 0, ["n is not a multiple of 8"]),
        (LINE, lambda n: n % 8 == 0 or n == 1, ["n is a multiple of 8 (or 1)"]),
        (LINE, lambda n: not 300 <= n <= 320, ["n is not 300..320"]),
        (PLANE, lambda h, w: w % 64 != 1, ["w is not 1 more than a multiple of 64"]),
        (PLANE, lambda h, w: h == w, ["h is exactly w"]),
        (PLANE, lambda h, w: h + w <= 512, ["h + w is at most 512"]),
        (PLANE, lambda h, w: (h // 16) * (w // 16) <= 1024, ["(h // 16) * (w // 16) is at most 1024"]),
        (PLANE, lambda h, w: (-h // 32) * (-w // 32) >= 30, ["ceil(h / 32) * ceil(w / 32) is at least 30"]),
        (IMAGES, lambda b, h, w: b != 3, ["batch is not 3"]),
        (
            IMAGES,
            lambda b, h, w: -h % 32 < 8 and -w % 32 < 8,
            ["h is a multiple of 32, or up to 7 less", "w is a multiple of 32, or up to 7 less"],
        ),
    ],
)
def test_the_rule_is_found_and_holds_on_fresh_shapes(space, accepts, words):
    rule, _ = learned(space, accepts)
    assert rule.confirmed and list(map(str, rule.conditions)) == words
    assert all(said == accepts(*point) for point, said in claims(space, rule).items())


@pytest.mark.parametrize("stride", [4, 8])
def test_a_short_scan_is_enough_where_the_smallest_sizes_work_by_broadcasting(stride):
    """PP-OCR det and YOLOv8n. A longer period can hold those sizes too, and refuting it spends the budget."""
    for seed in range(10):
        sizes = np.array(scan_sizes(np.arange(1, 513), 32, np.random.default_rng(seed))[:104])
        works = (sizes <= stride) | (-sizes % 32 < stride)
        (found,) = fitting.fit(["h"], sizes[works, None], sizes[~works, None])
        assert (found.period, found.residues) == (32, {0, *range(33 - stride, 32)})


@pytest.mark.parametrize("stride", [4, 8, 16])
@pytest.mark.parametrize("budget", [400])
def test_a_rule_that_is_learned_in_a_hurry_holds_every_small_size_that_works(stride, budget):
    def works(n):
        return n <= stride or -n % 32 < stride

    rule, _ = learned(LINE, works, budget)
    assert rule.confirmed and all(rule.accepts((n,), {"n": n}) == works(n) for n in range(1, 701))


def test_noise_gets_no_rule_and_untested_shapes_are_unknown():
    rule, asked = learned(PLANE, lambda *point: zlib.crc32(repr(point).encode()) % 10 > 2, budget=300)
    assert not rule.confirmed and rule.accepted | rule.rejected == set(asked)
    assert all(said is None for point, said in claims(PLANE, rule).items() if not rule.tested(point))


@pytest.mark.parametrize("budget", [1, 20, 60, 150])
def test_a_small_budget_is_kept_and_claims_nothing_false(budget):
    def accepts(batch, h, w):
        return h % 32 == w % 32 == 0

    rule, asked = learned(IMAGES, accepts, budget)
    assert len(asked) <= budget + 16
    assert all(said in (None, accepts(*point)) for point, said in claims(IMAGES, rule).items())


def test_a_model_that_accepts_nothing():
    rule, _ = learned(LINE, lambda n: False)
    assert not rule.accepted and not any(claims(LINE, rule).values())


def test_sizes_too_large_to_try_are_unknown():
    rule, _ = learned(LINE, lambda n: True if n <= 400 else None)
    assert [rule.accepts((n,), {"n": n}) for n in (399, 401, 700)] == [True, None, None]


def test_a_rerun_goes_on_from_what_a_small_budget_found():
    def accepts(batch, h, w):
        return h % 32 == w % 32 == 0

    asked, rule = [], None
    while not (rule and rule.confirmed):
        begun = len(asked)

        def oracle(points):
            asked.extend(points)
            return [accepts(*point) for point in points]

        rule = Learner(IMAGES, oracle, 100, answers(rule), lambda: len(asked)).learn([IMAGES.box.max])
        assert len(asked) > begun
    assert rule == learned(IMAGES, accepts)[0] and len(set(asked)) == len(asked)


def test_a_period_that_was_not_seen_to_repeat_is_not_confirmed():
    rule, _ = learned(space_of(n=(1, 300)), lambda n: n in (52, 296))
    assert not rule.periods
