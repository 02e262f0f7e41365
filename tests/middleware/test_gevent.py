"""Waiting under gevent, in a process of its own because patching cannot be undone."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
import gevent.monkey
if sys.argv[1] == "patched":
    gevent.monkey.patch_all()
import gevent.event
from pyguard import Guard, Rule
from pyguard.middleware import WSGIMiddleware
from tests.support.clients import call_wsgi, make_environ

release, order = gevent.event.Event(), []

def view(environ, start_response):
    order.append(environ["QUERY_STRING"])
    release.wait()
    start_response("200 OK", [])
    return []

rules = [Rule("slot", concurrency=1, wait="1h"), Rule("rate", rate="5/day")]
app = WSGIMiddleware(view, Guard("test", rules, max_keys=100))
calls = [gevent.spawn(call_wsgi, app, make_environ(f"/?{n}")) for n in range(5)]
gevent.sleep(0)
calls.pop(1).kill()
calls.append(gevent.spawn(call_wsgi, app, make_environ("/?5")))
gevent.sleep(0)
release.set()
print(*{call.get().status for call in calls}, *order)
"""


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_greenlets_wait_in_turn_and_a_killed_one_keeps_nothing(mode):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-P", "-c", f"__import__('sys').path.append({str(root)!r}){SCRIPT}"]
    output = subprocess.check_output([*command, mode], text=True, timeout=60)
    assert output == "200 0 2 3 4 5\n"
