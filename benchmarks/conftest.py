import gc
import math
import os
import platform
import tempfile
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from benchmarks.chart import draw
from benchmarks.report import table
from pyguard import Guard
from tests.support.redis import RedisServer

# A batch is 1,000 calls, so pytest-benchmark's microseconds read as nanoseconds a call.
UNROLLED, LOOPS = 100, 10
BATCH = UNROLLED * LOOPS

FIGURES = pytest.StashKey[dict]()
SUITES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--chart", type=Path, help="draw the ratios to peers in this SVG file")


def pytest_configure(config):
    config.stash[FIGURES] = {}
    config.stash[SUITES] = []


def pytest_collection_finish(session):
    session.config.stash[SUITES] = list(dict.fromkeys(item.module for item in session.items))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = [row for suite in config.stash[SUITES] for row in suite.ROWS]
    terminalreporter.section("pyguard beside its peers and targets")
    terminalreporter.line(
        f"{platform.python_implementation()} {platform.python_version()}, {platform.machine()}, "
        f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}. "
        "The ratio is other / pyguard.\n"
    )
    for line in table(rows, config.stash[FIGURES]):
        terminalreporter.line(line)
    if path := config.getoption("--chart"):
        path.write_text(draw(rows, config.stash[FIGURES]))


@pytest.fixture
def figures(pytestconfig):
    """The run's figures by name, in seconds, bytes or shares of one."""
    return pytestconfig.stash[FIGURES]


@pytest.fixture
def record_batches(benchmark, figures, request):
    """Records the median time of one call, once ``benchmark`` has run batches of them."""
    benchmark.group = f"{request.path.stem.removeprefix('test_')}, {BATCH:,} calls"

    def record(name):
        if not benchmark.disabled:
            figures[name] = benchmark.stats.stats.median / BATCH

    return record


@pytest.fixture
def time_statement(benchmark, record_batches):
    """Times a statement as a caller would write it, with ``names`` as its local variables.

    It is written out many times in one function, so no lambda and almost no loop is timed with it.
    """

    def run(name, statement, **names):
        setup = ["gc.enable()", *(f"{each} = names[{each!r}]" for each in names)]
        timer = timeit.Timer(
            "\n".join([statement] * UNROLLED), "\n".join(setup), globals={"gc": gc, "names": names}
        )
        timer.timeit(LOOPS)  # lets the interpreter specialise the calls
        benchmark(timer.timeit, LOOPS)
        record_batches(name)

    return run


@pytest.fixture
def time_in_turns(figures):
    """Times ``call(times)`` for each name, in short batches by turns. The fastest batch counts.

    It is for a difference that is smaller than the machine's drift from one test to the next.
    """

    def run(calls, *, rounds=200, batch):
        for _ in range(rounds):
            for name, call in calls.items():
                seconds = timeit.timeit(
                    partial(call, batch), "gc.enable()", number=1, globals={"gc": gc}
                )
                figures[name] = min(figures.get(name, math.inf), seconds / batch)

    return run


@pytest.fixture
def state_dir():
    """On tmpfs, as by default, but apart from any real service's."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="pyguard-bench-") as path:
        yield Path(path)


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def make_guard(state_dir):
    """Makes guards as in production: a real clock, a shared file, a table of the default size."""
    with ExitStack() as stack:
        yield lambda *rules, name="bench", **options: stack.enter_context(
            Guard(name, rules, state_dir=state_dir, **options)
        )
