"""A guard lasts as long as any part of it is in use, and leaves nothing behind."""

import gc
import uuid

import pytest

from pyguard import Guard, Overload, Rule
from pyguard.middleware import WSGIMiddleware
from tests.support.clients import call_wsgi, make_environ
from tests.support.processes import run_python
from tests.support.waiting import wait_until

GEVENT = "import gevent.monkey; gevent.monkey.patch_all(); gevent.sleep(0.001)"
SCRIPT = """
import gc, os
from pyguard import Guard, Overload
from tests.support.waiting import wait_until

class Service:
    def __init__(self, name):
        self.guard = Guard(name, max_keys=10, {options})
        self.guard.limiter("sms", "5/hour").allow()

    def sample(self):
        return 0.5, 0.5

def in_use():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

before = in_use()
services = [Service(f"{name}{{number}}") for number in range(20)]
wait_until(lambda: all(each.guard.stats(){is_working} for each in services), 40)
del services
wait_until(lambda: gc.collect() >= 0 and in_use() == before, 15)
"""


WITH_SERVERS = [
    pytest.param(kind, marks=pytest.mark.servers) for kind in ("redis", "zookeeper", "gevent")
]


@pytest.mark.parametrize("kind", ["overload", "own sampler", *WITH_SERVERS])
def test_twenty_dropped_guards_leave_no_thread_or_descriptor(request, kind):
    if kind == "redis":
        options = f"redis={request.getfixturevalue('redis_server').url!r}"
    elif kind in ("zookeeper", "gevent"):
        options = f"zookeeper={request.getfixturevalue('shared_zookeeper').hosts!r}"
    else:
        options = f"overload=Overload(1, sampler={'self.sample' if 'own' in kind else None})"
    setting = options.partition("=")[0]
    is_working = str([setting]) + str(["memory" if setting == "overload" else "connected"])
    script = SCRIPT.format(options=options, name=uuid.uuid4().hex, is_working=is_working)
    done = run_python(GEVENT * (kind == "gevent") + script)
    assert (done.returncode, done.stderr) == (0, "")


def _app(environ, start_response):
    start_response("200 OK", [])
    return []


PARTS = {
    "limiter": lambda guard: guard.limiter("sms", "5/hour").allow,
    "breaker": lambda guard: guard.breaker("engine")(lambda: True),
    "middleware": lambda guard: (
        lambda app=WSGIMiddleware(_app, guard): call_wsgi(app, make_environ()).status == 200  # noqa: B008
    ),
}


@pytest.mark.parametrize("part", PARTS)
def test_part_that_outlives_its_guard_keeps_background_work_going(part):
    samples = []
    overload = Overload(None, sampler=lambda: samples.append(0))
    guard = Guard("test", [Rule("all", rate="5/hour")], overload=overload, max_keys=10)
    guard.stats()
    use = PARTS[part](guard)
    del guard, overload
    gc.collect()
    samples.clear()
    wait_until(lambda: len(samples) >= 2)
    assert use()
