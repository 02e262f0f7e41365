"""A process with a guard exits promptly and with its own code, whatever its threads are doing."""

import socket
import subprocess
import sys
import uuid

import pytest

from tests.support.servers import TIMEOUT

PATCHES = {
    "threads": "",
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "gevent with real threads": "import gevent.monkey; gevent.monkey.patch_all(thread=False)",
    "gevent's sockets alone": "import gevent.monkey; gevent.monkey.patch_socket()",
}

# Python ends a daemon thread only if that wakes, so the process lingers until each has done so.
# An exit that waits for its whole timeout is taken for a hang.
SCRIPT = """
import atexit, ctypes, sys, time
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(600_000), None)
{patch}
{early}
from pyguard import Guard
from pyguard import Overload
from pyguard._runtime import threads
threads._TIMEOUT_SECONDS = 1000
guard = Guard("{name}", max_keys=10, {options})
def until(condition):
    while not condition():
        time.sleep(0.01)
    return True
{then}
sys.exit(7)
"""
CONNECT = "until(lambda: guard.stats()['zookeeper']['connected'])"


def run(patch, options, then, early=""):
    name = uuid.uuid4().hex
    script = SCRIPT.format(patch=PATCHES[patch], name=name, options=options, then=then, early=early)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 7, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.fixture
def zookeeper(shared_zookeeper):
    return f"zookeeper='{shared_zookeeper.hosts}'"


@pytest.mark.parametrize(
    ("patch", "then"),
    [
        *(pytest.param(patch, CONNECT, id=patch) for patch in PATCHES),
        pytest.param("gevent", "guard.stats()", id="starting"),
        pytest.param("gevent", f"{CONNECT}; guard.close()", id="closing"),
    ],
)
def test_exit_with_zookeeper_and_the_sampler(zookeeper, patch, then):
    run(patch, f"{zookeeper}, overload=Overload(max_wait=None)", then)


@pytest.mark.parametrize("patch", PATCHES)
def test_exit_with_redis(redis_server, patch):
    then = (
        "until(lambda: guard.limiter('a', '1/second').allow() and guard.stats()['redis']['hosts'])"
    )
    run(patch, f"redis='{redis_server.url}'", then)


@pytest.mark.parametrize("stuck", ["while True: pass", "libc.pause()"])
def test_exit_while_a_listener_keeps_the_thread_from_its_hub(zookeeper, tmp_path, stuck):
    then = f"""
threads._TIMEOUT_SECONDS, entered = 2, []
def listen(*_):
    entered.append(True)
    {stuck}
guard.breaker("engine", on_change=listen)
other = Guard(guard.name, {zookeeper}, max_keys=10, state_dir="{tmp_path}")
other.breaker("engine").force("open")
guard._parts.attachment.refresh()  # unlike a call, it leaves the listener to the background
until(lambda: entered)
"""
    run("gevent", zookeeper, then)


@pytest.fixture
def slow_certificates(certificate, tmp_path, monkeypatch):
    """A script's lines that return once a thread has begun to load the system's certificates."""
    pem = "-----BEGIN CERT" + certificate.read_text().partition("-----BEGIN CERT")[2]
    (tmp_path / "many.pem").write_text(pem * 1000)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "many.pem"))
    return """
import ssl
loading, load = [], ssl.SSLContext.set_default_verify_paths
ssl.SSLContext.set_default_verify_paths = lambda context: loading.append(True) or load(context)
guard.stats()
guard.limiter("a", "1/second").allow()
until(lambda: loading)
"""


def test_exit_while_tls_to_zookeeper_is_being_set_up(slow_certificates):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"127.0.0.1:{silent.getsockname()[1]}"
        options = {"hosts": hosts, "use_ssl": True, "timeout": 1}
        run("threads", f"zookeeper={options}", slow_certificates)


def test_exit_while_tls_to_redis_is_being_set_up(redis_tls, slow_certificates):
    run("threads", f"redis='rediss://127.0.0.1:{redis_tls.spare_port}'", slow_certificates)


def test_exit_hook_can_still_force_a_breaker(zookeeper):
    early = "atexit.register(lambda: print(until(lambda: guard.breaker('e').force('open'))))"
    assert run("gevent", zookeeper, CONNECT, early) == "True\n"
