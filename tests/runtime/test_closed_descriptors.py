"""A process closes all of its descriptors, as a daemon does, and the app reuses the numbers."""

import uuid

import pytest

from tests.support.processes import run_python

# The app's sockets each hold a message, and each one's peer must hear nothing.
SCRIPT = """
import gc, os, psutil, socket, sys, threading
from pyguard import Guard, Overload
from tests.support.waiting import wait_until

between_calls = threading.Lock()
{prelude}
guard = Guard("{name}", max_keys=100, redis_timeout={timeout}, {options})
sms = guard.limiter("sms", "5/hour")
assert sms.allow()
wait_until(lambda: {ready})
with between_calls:
    child = {forks} and os.fork()
if child:
    guard.close()
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
with between_calls:
    os.closerange(3, 1024)
    pairs = [socket.socketpair() for _ in range(10)]
for each in sum(pairs, ()):
    each.send(b"the app's")
    each.setblocking(False)
{then}
guard.close()
del guard, sms
wait_until(lambda: gc.collect() >= 0 and len(os.listdir("/proc/self/task")) == 1, 30)
for each in sum(pairs, ()):
    assert each.recv(100) == b"the app's"
for each in sum(pairs, ()):
    each.send(b"more")
"""

# A number that is reused between a check and its call is a known limit. kazoo is busy just as the
# script closes the descriptors, so this keeps the two apart.
ONE_AT_A_TIME = """
from pyguard._runtime.sockets import OwnedSocket

def whole(call):
    def locked(*args):
        with between_calls:
            return call(*args)
    return locked

OwnedSocket.send, OwnedSocket.recv = whole(OwnedSocket.send), whole(OwnedSocket.recv)
"""


def daemonise(options, ready, then, forks, timeout=20, prelude=""):
    done = run_python(SCRIPT.format(name=uuid.uuid4().hex, **locals()))
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.servers
@pytest.mark.parametrize("forks", [False, True])
@pytest.mark.parametrize("way", ["plain", "tls", "sentinel"])
def test_redis_leaves_the_apps_descriptors_alone_and_goes_on(request, tmp_path, way, forks):
    if way == "tls":
        server = request.getfixturevalue("redis_tls")
        pem = request.getfixturevalue("certificate")
        url = f"rediss://127.0.0.1:{server.spare_port}?ssl_ca_certs={pem}&ssl_certfile={pem}"
    else:
        url = request.getfixturevalue("redis_server" if way == "plain" else "redis_sentinels").url
    then = f"""
assert sms.allow()
with Guard(guard.name, max_keys=9, redis_timeout=20, redis="{url}", state_dir="{tmp_path}") as far:
    assert far.limiter("sms", "5/hour").peek().remaining == 3
"""
    daemonise(f"redis={url!r}", "guard.stats()['redis']['connected']", then, forks)


@pytest.mark.parametrize("forks", [False, True])
def test_zookeeper_leaves_the_apps_descriptors_alone_and_goes_on(shared_zookeeper, forks):
    options, ready = f"zookeeper={shared_zookeeper.hosts!r}", "guard.stats()['zookeeper']['hosts']"
    then = "wait_until(lambda: guard.breaker('e').force('open'), 30)"
    daemonise(options, ready, then, forks, prelude=ONE_AT_A_TIME)


@pytest.mark.servers
@pytest.mark.parametrize("store", ["redis", "zookeeper"])
def test_descriptors_are_closed_while_a_server_is_slow_to_answer(request, store):
    proxy = request.getfixturevalue(f"{store}_proxy")
    proxy.delay = 0.5
    where = proxy.hosts if store == "zookeeper" else f"redis://127.0.0.1:{proxy.port}/1"
    is_connecting = "any(c.raddr and c.pid == os.getpid() for c in psutil.net_connections())"
    daemonise(f"{store}={where!r}", is_connecting, "", forks=False, timeout=0.01)


def test_sampler_never_has_a_file_open_while_the_app_runs():
    """The app could close it then, and open one of its own under that number."""
    done = run_python("""
        import os, sys
        from pyguard import Guard, Overload
        from tests.support.waiting import wait_until

        guard = Guard("test", max_keys=10, overload=Overload(None))
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        wait_until(lambda: guard.stats()["overload"]["memory"])
        print([path for path in opened if path.startswith(("/proc", "/sys"))])
    """)
    assert done.stdout == "[]\n", done.stderr
