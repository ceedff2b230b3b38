"""Option values in the forms that people type."""

from pathlib import Path

import pytest

from shapesweep.errors import UsageError
from shapesweep.options import Options


def read(name, value):
    return getattr(Options.of({"model": "model.onnx", name: value}), name)


@pytest.mark.parametrize("typed", ["0,02", "y=0,02", "y=1,5e-2", "1,5E-3", "z=0.1,y=2,5e-3"])
def test_a_decimal_comma_is_not_read_as_two_tolerances(typed):
    with pytest.raises(UsageError, match="decimal point"):
        read("tolerance", typed)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("y=0.1,1e-2", {"y": 0.1, "": 0.01}),
        ("y=0,0.02", {"y": 0, "": 0.02}),
        ("y=1,2=0.5", {"y": 1, "2": 0.5}),
    ],
)
def test_a_comma_separates_tolerances(typed, meant):
    assert read("tolerance", typed) == meant


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    assert read("out", "~no-such-user") == Path("~no-such-user")
    assert read("out", "~/run") == Path.home() / "run"


def test_a_path_that_cannot_be_looked_up_is_bad_input():
    with pytest.raises(UsageError, match="File name too long"):
        read("inputs", "x" * 300)


def test_a_limit_is_given_in_full():
    with pytest.raises(UsageError, match="from 0 to 4294967296"):
        read("seed", -1)
