import os
import random
import signal
from contextlib import suppress

import pytest

from pyguard import Refused
from pyguard._native.shm.host import HEADER_SIZE
from tests.redis.hosts import has_debits
from tests.support.processes import run_python
from tests.support.waiting import wait_until

JUNK = {
    "ones": lambda size: b"\xff" * size,
    "low-bits": lambda size: b"\x01" * size,
    "twos": lambda size: b"\x02" * size,
    **{f"random-{seed}": random.Random(seed).randbytes for seed in range(4)},
}


def _overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("offset", [0, 8, 12, 48, 56, 64, 72, 80, 96, HEADER_SIZE - 1])
def test_file_with_a_damaged_header_is_replaced(spend, state_file, caplog, offset):
    _overwrite(state_file, offset, bytes([state_file.read_bytes()[offset] ^ 1]))
    assert [spend(), spend()] == [True, False]
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("size", [0, 50, HEADER_SIZE, 5000])
def test_truncated_file_is_regrown(spend, state_file, size):
    full_size = state_file.stat().st_size
    os.truncate(state_file, size)
    assert [spend(), spend()] == [True, False]
    assert state_file.stat().st_size == full_size


@pytest.mark.parametrize("when", ["before-opening", "while-mapped"])
@pytest.mark.parametrize("junk", JUNK.values(), ids=JUNK)
def test_junk_in_the_body_locks_nobody_out(make_guard, state_file, workers, junk, when):
    def fill():
        _overwrite(state_file, HEADER_SIZE, junk(state_file.stat().st_size - HEADER_SIZE))

    if when == "before-opening":
        fill()
    guard = make_guard()
    limiter, breaker = guard.limiter("daily", "2/day"), guard.breaker("b", concurrency=2, slow=60)
    if when == "while-mapped":
        with breaker.permit():
            workers.run(fill)  # elsewhere, since closing the file would drop this process's locks
    for key in range(200):
        assert [limiter.allow(key) for _ in range(3)] == [True, True, False]
    with breaker.permit(), breaker.permit(), pytest.raises(Refused):
        breaker.permit()
    for _ in range(50):
        with suppress(Refused), breaker.permit() as permit:
            permit.fail()
    assert guard.stats()["breakers"]["b"]["state"] == "open"


@pytest.mark.parametrize("junk", JUNK.values(), ids=JUNK)
def test_junk_among_the_debits_is_not_sent_to_redis(make_guard, state_file, redis_server, junk):
    _overwrite(state_file, HEADER_SIZE, junk(state_file.stat().st_size - HEADER_SIZE))
    guard = make_guard(redis=redis_server.url, redis_timeout=20, clock=None)
    limiter = guard.limiter("daily", "20/day", exact=False)
    for key in range(20):
        assert sum(limiter.allow(key) for _ in range(22)) == 20
    wait_until(lambda: not has_debits(guard))
    assert len(redis_server.client.keys("*:limiter:*")) == 20
    assert not guard.stats()["redis"]["in_outage"]


def test_junk_is_not_carried_into_a_resized_table(spend, state_file):
    _overwrite(state_file, HEADER_SIZE, JUNK["random-0"](state_file.stat().st_size - HEADER_SIZE))
    assert [spend(max_keys=10), spend(max_keys=10)] == [True, False]


def _run(code, *, before="", after=""):
    start = f"""
import faulthandler, glob, mmap, os, resource, signal
from pyguard import Guard
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
{before}
guard = Guard("test", max_keys=1000)
limiter = guard.limiter("daily", "1/day")
limiter.allow()
(path,) = glob.glob(os.environ["PYGUARD_STATE_DIR"] + "/*")
{after}
"""
    return run_python(start + code)


FAULTHANDLER = pytest.mark.parametrize(
    "setup",
    [{}, {"before": "faulthandler.enable()"}, {"after": "faulthandler.enable()"}],
    ids=["plain", "faulthandler-first", "faulthandler-last"],
)


@FAULTHANDLER
@pytest.mark.parametrize("room", ["resource.RLIM_INFINITY", "0"])
def test_truncation_while_mapped_is_no_bus_error(setup, room):
    code = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
for size in (5000, 0):
    os.truncate(path, size)
    print(limiter.allow(size), limiter.allow(size))
"""
    result = _run(code, **setup)
    assert (result.returncode, result.stdout) == (0, "True False\n" * 2), result.stderr


def test_file_that_was_truncated_while_mapped_is_still_the_hosts(spend):
    code = "os.truncate(path, 0); assert limiter.allow()"
    assert _run(code).returncode == 0
    assert not spend()


def test_bus_error_that_another_worker_has_repaired_is_survived():
    # faulthandler passes it on without its address, and by then the file is regrown.
    code = """
import time
reader, writer = os.pipe()
os.set_blocking(writer, False)
try:
    while True:
        os.write(writer, bytes(4096))
except BlockingIOError:
    os.set_blocking(writer, True)
parent, (has_forked, child_is_ready) = os.getpid(), os.pipe()
if os.fork() == 0:
    os.close(writer)
    os.write(child_is_ready, b"x")  # its fork hooks, which read the file, have run
    while os.path.getsize(path):
        time.sleep(0.001)
    while open(f"/proc/{parent}/stat").read().rpartition(")")[2].split()[0] != "S":
        time.sleep(0.001)
    limiter.allow("other")
    while os.read(reader, 65536):
        pass
    os._exit(0)
os.read(has_forked, 1)
os.truncate(path, 0)
faulthandler.enable(writer)  # it blocks on the full pipe until the child has repaired the file
print(limiter.allow(), limiter.allow())
"""
    result = _run(code)
    assert (result.returncode, result.stdout) == (0, "True False\n"), result.stderr


@FAULTHANDLER
def test_bus_error_in_other_memory_stays_fatal(setup):
    code = """
from pyguard._runtime.platform import nameless_file
fd = nameless_file()
os.ftruncate(fd, 1)
view = mmap.mmap(fd, 1)
os.ftruncate(fd, 0)
view[0]
"""
    result = _run(code, **setup)
    assert result.returncode == -signal.SIGBUS
    assert ("Bus error" in result.stderr) == bool(setup)


def test_bus_error_that_is_sent_stays_fatal():
    assert _run("os.kill(os.getpid(), signal.SIGBUS)").returncode == -signal.SIGBUS
