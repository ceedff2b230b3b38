import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def _own_share_of_the_cores():
    """A sweep starts a process on every core that it may use, and a hundred of them crawl on one GPU."""
    if not (count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))) or not hasattr(
        os, "sched_setaffinity"
    ):
        yield
        return
    cores, own = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cores[own % count :: count] or cores)
    yield
    os.sched_setaffinity(0, cores)
