import uuid
from types import SimpleNamespace

import pytest

from pyguard._runtime.background import Background
from tests.support.processes import run_python
from tests.support.waiting import wait_until


def test_task_that_raises_ends_neither_itself_nor_another(make_guard, caplog):
    events = []
    failing = SimpleNamespace(tick=lambda: 1 / 0, stop=lambda: None)
    healthy = SimpleNamespace(
        tick=lambda: events.append("tick"), stop=lambda: events.append("stop")
    )
    background = Background(
        make_guard()._parts.publisher.control, [lambda: failing, lambda: healthy]
    )
    background.start()
    wait_until(lambda: len(events) >= 2)
    assert "stop" not in events
    background.close()
    wait_until(lambda: events[-1] == "stop")
    assert caplog.text.count("raised ZeroDivisionError") == 1


# Each is a way to make the next attempts fail, and the line that ends it.
FAULTS = {
    "no thread": (
        "import threading; threading.stack_size(2**46)",
        "threading.stack_size(0)",
    ),
    "no descriptor": (
        "import resource; limits = resource.getrlimit(7); resource.setrlimit(7, (0, limits[1]))",
        "resource.setrlimit(7, limits)",
    ),
}
SCRIPT = """
import logging, traceback
from pyguard import Guard, Overload
from tests.support.waiting import wait_until

errors = []
logging.getLogger("pyguard").addFilter(errors.append)
guard = Guard("{name}", max_keys=10, {options})
sms, engine = guard.limiter("sms", "9999/second"), guard.breaker("engine")(lambda: True)
def use():
    assert sms.allow() and engine()
    return guard.stats()
{before}
{fault}
wait_until(lambda: use() and errors)
{cure}
wait_until(lambda: use(){is_working}, 15)
"""


@pytest.fixture
def resumes(request):
    def run(kind, fault, cure, before=""):
        options, is_working = "overload=Overload(None)", "['overload']['memory']"
        if kind != "overload":
            is_working = f"['{kind}']['connected']"
        if kind == "redis":
            options = f"redis={request.getfixturevalue('redis_server').url!r}"
        elif kind == "zookeeper":
            options = f"zookeeper={request.getfixturevalue('shared_zookeeper').hosts!r}"
        done = run_python(SCRIPT.format(name=uuid.uuid4().hex, **locals()))
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "kind", ["overload", pytest.param("redis", marks=pytest.mark.servers), "zookeeper"]
)
def test_work_that_could_not_start_resumes(resumes, kind, fault):
    resumes(kind, *FAULTS[fault])


@pytest.mark.servers
@pytest.mark.parametrize("allowed", range(4))
def test_zookeeper_resumes_whichever_of_its_threads_could_not_start(resumes, allowed):
    """It has its own, and kazoo's three. Those of a client that failed must go."""
    fault = f"""
import itertools, threading
start, count = threading.Thread.start, itertools.count()
def refuse(thread):
    if next(count) >= {allowed}:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = refuse
"""
    cure = """
threading.Thread.start = start
ours = lambda: sum("pyguard" in each.name for each in threading.enumerate())
wait_until(lambda: use()["zookeeper"]["connected"] and ours() == 4, 15)
"""
    resumes("zookeeper", fault, cure)


@pytest.mark.servers
@pytest.mark.parametrize("kind", ["redis", "zookeeper"])
def test_work_resumes_after_an_error_in_reporting_another(resumes, kind):
    fault = """
import socket
look_up = socket.getaddrinfo
def fail(record):
    errors.append(record)
    if len(errors) == 1:
        raise RuntimeError
logging.getLogger("pyguard").filters, socket.getaddrinfo = [fail], lambda *_, **__: []
"""
    resumes(kind, fault, "socket.getaddrinfo = look_up")


def test_error_is_survived_with_no_descriptor_to_log_its_traceback():
    done = run_python("""
        import resource
        from pyguard import Guard
        guard = Guard("test", max_keys=10, breakers={"engine": {"min_calls": 1}})
        engine = guard.breaker("engine", on_change=lambda *_: 1 / 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        with engine.permit() as permit:
            permit.fail()
        print(engine.state)
    """)
    assert done.stdout == "open\n", done.stderr


def test_breaker_opens_in_a_daemon_that_can_no_longer_import_logging():
    script = """
import sys, pyguard
engine = pyguard.Guard("test", max_keys=10).breaker("engine", min_calls=1)
sys.modules["logging"] = None
with engine.permit() as permit:
    permit.fail()
assert engine.state == "open"
assert engine.force("closed")
"""
    done = run_python(script)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def test_background_thread_waits_for_descriptors_under_gevent():
    done = run_python("""
        import gevent.monkey; gevent.monkey.patch_all()
        import contextlib, os, resource
        from pyguard import Guard, Overload, Rule
        from tests.support.waiting import wait_until
        samples, taken = [], []
        def make(name):
            overload = Overload(None, sampler=lambda: samples.append(name) or (0, 0))
            return Guard(name, [Rule("r", rate="9/second", adaptive=True)], max_keys=10,
                         overload=overload)
        first, second = make("first"), make("second")
        first.limiter("any", "9/second").allow()  # gevent imports what a thread needs
        wait_until(lambda: samples)
        limiter = second.limiter("any", "9/second")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        assert limiter.allow()
        gevent.monkey.get_original("time", "sleep")(0.1)  # a thread, if there is one, gets to run
        for fd in taken:
            gevent.monkey.get_original("os", "close")(fd)
        wait_until(lambda: limiter.peek() and "second" in samples)
    """)
    assert done.returncode == 0, done.stderr
