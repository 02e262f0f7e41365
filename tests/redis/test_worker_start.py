"""Workers connect before their first request, and no other process does."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import run_python
from tests.support.redis import RedisServer
from tests.support.servers import TIMEOUT, serve
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def start(redis, tmp_path):
    def start(kind, app, *options):
        env = {"REDIS_URL": redis.url, "APP": app}
        target = "tests.redis.starting:app"
        return serve(kind, target, tmp_path, workers=2, ready=None, env=env, options=options)

    return start


def connected(server, redis):
    """The ids of the server's processes that have a connection to Redis."""
    parent, found = psutil.Process(server.process.pid), set()
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):
            find = getattr(process, "net_connections", None) or process.connections
            if any(each.raddr == redis.address for each in find()):
                found.add(process.pid)
    return found


def two_workers(server, redis, but=frozenset()):
    def find():
        assert server.process.poll() is None
        found = connected(server, redis)
        assert server.process.pid not in found
        return found if len(found) == 2 and not found & but else None

    return wait_until(find, TIMEOUT)


@pytest.mark.parametrize(
    "setup",
    [
        "gunicorn-sync flask",
        "gunicorn-gthread django --preload",
        "gunicorn-gevent wsgi --preload",
        "gunicorn-asgi django-asgi --asgi-lifespan=off",
        "uwsgi wsgi --lazy-apps",
        "uvicorn asgi",
    ],
)
def test_workers_connect_with_no_request(start, redis, setup):
    with start(*setup.split()) as server:
        two_workers(server, redis)
        assert "Traceback" not in server.log


def test_uwsgi_calls_the_apps_own_hook_too_and_its_mule_does_not_connect(start, redis):
    with start("uwsgi", "wsgi", "--mule") as server:
        workers = two_workers(server, redis)
        wait_until(lambda: server.log.count("own hook") == 3)
        assert all(f"(pid: {pid}, cores" in server.log for pid in workers)
        os.kill(min(workers), signal.SIGKILL)
        two_workers(server, redis, but={min(workers)})


def test_gunicorn_calls_its_own_hook_too_and_after_a_reload(start, redis, tmp_path):
    hook = "def post_worker_init(worker):\n    worker.log.info('own hook %s', worker.pid)\n"
    (tmp_path / "gunicorn.conf.py").write_text(hook)
    with start("gunicorn-preload", "wsgi") as server:
        first = two_workers(server, redis)
        server.process.send_signal(signal.SIGHUP)
        second = two_workers(server, redis, but=first)
        assert all(server.log.count(f"own hook {pid}\n") == 1 for pid in first | second)


def test_program_that_does_not_serve_and_its_child_do_not_connect(redis, monkeypatch):
    monkeypatch.setenv("REDIS_URL", redis.url)
    done = run_python("""
        import os, threading
        import gunicorn.app.base
        import tests.redis.starting

        if child := os.fork():
            os.waitpid(child, 0)
        print(threading.active_count())
    """)
    assert done.stdout.split() == ["1", "1"], done.stderr
