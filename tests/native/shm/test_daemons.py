"""A process that closes every descriptor after it has made a guard, as a daemon does."""

import mmap
import os
import struct

import pytest

from pyguard import Overloaded
from pyguard._native.shm.host import file_size, space_needed
from tests.support.released import ReleasedWorker
from tests.support.waiting import wait_until

START = """
import fcntl, gc, glob, os, resource, signal
from pyguard.testing import FakeClock

guard = Guard("test", max_keys=1000, clock=FakeClock() if PRIVATE else None)
engine = guard.breaker("engine", concurrency=1)
path = "".join(glob.glob(os.environ["PYGUARD_STATE_DIR"] + "/*.pyguard"))
DATA = os.dup2(os.open(DATA_PATH, os.O_RDWR), 256)  # another user could not open it
own = []

def close_all():
    os.closerange(3, 256)
    own[:] = [os.dup(DATA) for _ in range(8)]

def replace_all():
    own[:] = [os.dup2(DATA, number) for number in range(3, 16)]

def fork():
    if os.fork():
        os._exit(0)

def lose_access():
    with Guard("warm", max_keys=1, clock=FakeClock()) as other:  # it may not import afterwards
        other.publish('[[rules]]\\nname = "a"\\nrate = "1/s"')
    os.setuid(65534) if os.getuid() == 0 else os.chmod(path, 0)

def delete():
    os.unlink(path)

def is_full():
    try:
        with engine.permit():
            return False
    except Overloaded:
        return True

def in_child(function):
    if (pid := os.fork()) == 0:
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def own_are_untouched():
    def is_locked():
        try:
            fcntl.lockf(own[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        return False

    is_same = all(os.path.samestat(os.fstat(fd), os.fstat(DATA)) for fd in own)
    return is_same and os.fstat(DATA).st_size == 0 and not in_child(is_locked)
"""
RULES = '[[rules]]\nname = "published"\nrate = "1/day"'
HOLD = "permit = engine.permit()"

# Each ends with a slot held.
WAYS = {
    "close": f"close_all(); {HOLD}",
    "dup2": f"replace_all(); {HOLD}",
    "close-while-serving": f"{HOLD}; close_all()",
    "fork-then-close": f"fork(); close_all(); {HOLD}",
    "close-then-fork": f"close_all(); fork(); {HOLD}",
    "new-directory": f"os.chdir('/'); fork(); close_all(); {HOLD}",
    "second-open": f"{HOLD}; open(path).close(); own.append(DATA)",
}
# The file cannot be opened again, so no further lock can be taken or seen.
WITHOUT_LOCKS = {
    "deleted-while-serving": f"delete(); {HOLD}; close_all()",
    "deleted": f"delete(); close_all(); fork(); {HOLD}",
    "new-user": f"lose_access(); fork(); close_all(); {HOLD}",
    "new-user-while-serving": f"lose_access(); {HOLD}; close_all()",
}
EVERY_WAY = pytest.mark.parametrize("way", WAYS | WITHOUT_LOCKS)


@pytest.fixture
def clock():
    """Guards here keep their state in a file."""


@pytest.fixture
def start(tmp_path):
    """Starts a process with this checkout's pyguard, which runs the code that it is sent."""
    started = []
    (data := tmp_path / "data").touch()

    def start(code="", *, private=False, **env):
        started.append(ReleasedWorker({"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | env))
        daemon = started[-1]
        daemon.run(f"DATA_PATH, PRIVATE = {str(data)!r}, {private}\n{START}")
        daemon.run(code)
        return daemon

    yield start
    for daemon in started:
        daemon.kill()
    assert data.read_bytes() == b""


def is_full(engine):
    try:
        with engine.permit():
            return False
    except Overloaded:
        return True


@EVERY_WAY
def test_daemon_keeps_its_files_its_slots_and_its_live_config(make_guard, start, way):
    guard = make_guard()
    engine = guard.breaker("engine", concurrency=1)
    daemon = start((WAYS | WITHOUT_LOCKS)[way])
    assert is_full(engine)
    assert daemon.eval("[guard.limiter('sms', '1/day').allow() for _ in 'ab']") == [True, False]
    assert not guard.limiter("sms", "1/day").allow()
    guard.publish(RULES)
    assert daemon.eval("[rule.name for rule in guard.rules]") == ["published"]
    daemon.run("guard.publish(None); guard.breaker('other').force('open')")
    assert (guard.rules, guard.breaker("other").state) == ((), "open")
    assert is_full(engine)
    assert daemon.eval("own_are_untouched()")
    daemon.run("guard.close()")
    assert daemon.eval("own_are_untouched()")
    wait_until(lambda: not is_full(engine))


@EVERY_WAY
def test_daemon_knows_which_workers_live(make_guard, start, workers, way):
    guard = make_guard()
    daemon = start((WAYS | WITHOUT_LOCKS)[way])
    daemon.run("permit.__exit__(None, None, None)")
    holder = workers.hold(guard.breaker("engine", concurrency=1).permit)
    assert daemon.eval("is_full()")
    holder.kill()
    wait_until(lambda: not daemon.eval("is_full()"))


@EVERY_WAY
def test_slot_of_a_daemon_that_dies_comes_back(make_guard, start, way):
    engine = make_guard().breaker("engine", concurrency=1)
    daemon = start((WAYS | WITHOUT_LOCKS)[way])
    assert is_full(engine)
    daemon.kill()
    wait_until(lambda: not is_full(engine))


@pytest.mark.parametrize("way", WAYS)
def test_released_workers_and_a_daemon_see_each_others_slots(start, way):
    with ReleasedWorker() as old:
        old.run(f"DATA_PATH, PRIVATE = '/dev/null', False\n{START}")
        daemon = start(WAYS[way])
        assert old.eval("is_full()")
        daemon.run("permit.__exit__(None, None, None)")
        old.run(HOLD)
        assert daemon.eval("is_full()")
    wait_until(lambda: not daemon.eval("is_full()"))


def test_child_does_not_keep_its_dead_parents_slot(make_guard, start):
    engine = make_guard().breaker("engine", concurrency=1)
    start(f"{HOLD}; fork()")
    wait_until(lambda: not is_full(engine))


# As under a server that loads the app as root: the parent lives on, and has not reaped its worker.
DEAD_WORKER = f"""
lose_access()
if (pid := os.fork()) == 0:
    {HOLD}
    os._exit(0)
os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
"""


def test_zombie_keeps_no_slot(make_guard, start):
    engine = make_guard().breaker("engine", concurrency=1)
    start(DEAD_WORKER)
    assert not is_full(engine)


def test_process_that_has_a_dead_workers_id_does_not_keep_its_slot(make_guard, start, state_dir):
    engine = make_guard().breaker("engine", concurrency=1)
    (path,) = state_dir.iterdir()
    pid = start(DEAD_WORKER).eval("pid")
    path.chmod(0o600)
    # No id can be had again on demand, so the worker's cell is given that of an older process.
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        cells = range(len(memory) - (space_needed(1000) - file_size(1000)), len(memory), 16)
        heads = {at: struct.unpack_from("=Q", memory, at)[0] for at in cells}
        ((at, head),) = [(at, head) for at, head in heads.items() if head >> 42 == pid]
        struct.pack_into("=Q", memory, at, head ^ (pid ^ os.getpid()) << 42)
    assert not is_full(engine)


@pytest.mark.parametrize("steps", ["close_all()", "lose_access(); fork(); close_all()"])
def test_file_of_an_idle_daemon_is_neither_swept_nor_resized(make_guard, start, state_dir, steps):
    start(steps)
    (path,) = state_dir.iterdir()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(128)
        file.write(struct.pack("=Q", 1))  # nothing in it matters any more
    os.utime(path, (0, 0))
    assert make_guard(max_keys=5000).stats()["keys"]["max_keys"] == 1000


def test_relative_state_directory_is_found_again(make_guard, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ReleasedWorker() as old:
        old.run(f"DATA_PATH, PRIVATE = '/dev/null', False\n{START}")
        start(WAYS["new-directory"], PYGUARD_STATE_DIR="state")
        assert old.eval("is_full()")


def test_private_state_goes_on(start):
    daemon = start(f"close_all(); {HOLD}", private=True)
    daemon.run(f"guard.publish({RULES!r}); guard.limiter('sms', '1/day')")
    assert daemon.eval("[rule.name for rule in guard.rules]") == ["published"]
    assert daemon.eval("in_child(is_full)")
    daemon.run("permit.__exit__(None, None, None); in_child(lambda: bool(engine.permit()))")
    assert daemon.eval("not is_full() and own_are_untouched()")


@pytest.mark.parametrize("private", [False, True])
def test_guard_that_is_collected_closes_nothing_of_the_applications(start, private):
    daemon = start("close_all(); del guard, engine; gc.collect()", private=private)
    assert daemon.eval("own_are_untouched()")


def test_applications_own_descriptor_of_the_state_file_stays_open(start):
    daemon = start("os.closerange(3, 256); fds = [os.open(path, os.O_RDWR) for _ in range(8)]")
    daemon.run("guard.close()")
    assert daemon.eval("[os.read(fd, 7) for fd in fds]") == [b"pyguard"] * 8


def test_standard_streams_numbers_are_left_for_the_daemon(start):
    code = """
def detach():
    os.closerange(0, 256)
    guard.limiter("sms", "1/day").allow()
    return [os.open(os.devnull, os.O_RDWR) for _ in range(3)] == [0, 1, 2]
"""
    assert start(code).eval("in_child(detach)")


@pytest.mark.parametrize("then", ["", "delete()"])
def test_truncated_file_is_not_regrown_in_the_applications(start, then):
    daemon = start(
        f"sms = guard.limiter('sms', '1/day'); close_all(); os.truncate(path, 0); {then}"
    )
    assert daemon.eval("[sms.allow(), sms.allow()]") == [True, False]
    assert daemon.eval("own_are_untouched()")


def test_database_is_untouched(start, tmp_path):
    daemon = start(f"""
import sqlite3
os.closerange(3, 256)
db = sqlite3.connect({str(tmp_path / "jobs.db")!r})
db.executescript("create table jobs(x); insert into jobs values (zeroblob(6000000))")
""")
    before = (tmp_path / "jobs.db").read_bytes()
    daemon.run("guard.limiter('sms', '5/hour'); guard.close()")
    assert (tmp_path / "jobs.db").read_bytes() == before
    assert daemon.eval("db.execute('select length(x) from jobs').fetchall()") == [(6_000_000,)]
