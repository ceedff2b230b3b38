import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shapesweep.isolation.semaphore import GaveUp, Semaphore


@pytest.mark.parametrize(("patience", "passes"), [(0, False), (600, True)])
def test_only_a_patient_wait_to_be_alone_lets_others_pass(patience, passes):
    gate, passed = Semaphore(threading.Event()), []

    def alone():
        with gate.take(alone=True, patience=patience):
            return gate.inside

    with ThreadPoolExecutor(1) as threads, gate.take():
        waiting = threads.submit(alone)
        while not gate._changed._waiters:
            pass
        try:
            with gate.take(give_up=lambda: True):
                passed.append(True)
        except GaveUp:
            pass
    assert bool(passed) == passes and waiting.result() == 1


def test_one_that_gave_up_waiting_to_be_alone_holds_nobody_back():
    gate = Semaphore(threading.Event())
    with gate.take(), pytest.raises(GaveUp), gate.take(alone=True, give_up=lambda: True):
        pass
    with gate.take(give_up=lambda: True):
        assert gate.inside == 1
