import itertools
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.servers import ASGI_SERVERS, read_answer, serve
from tests.support.waiting import wait_until


def start_hosts(stack, directory, hosts, **env):
    for i, (kind, app, *options) in enumerate(hosts):
        (directory / str(i)).mkdir()
        host = serve(kind, app, directory / str(i), workers=2, env=env, options=options)
        yield stack.enter_context(host)


def hammer(servers, path, headers=None):
    sent = [server.send(path, headers) for server in servers * 30]
    return Counter(read_answer(connection).status for connection in sent)


@pytest.mark.parametrize(
    "kinds",
    [
        ["gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent"],
        ["gunicorn-preload", "uwsgi", "uvicorn"],
        ["gunicorn-gevent --preload", "uwsgi --threads=4", "uwsgi --lazy-apps"],
    ],
    ids=", ".join,
)
def test_three_hosts_serve_exactly_the_limit_and_outlive_redis(redis_server, tmp_path, kinds):
    hosts = [
        (kind, f"tests.redis.served:{'asgi' if kind in ASGI_SERVERS else 'wsgi'}", *options)
        for kind, *options in map(str.split, kinds)
    ]
    with ExitStack() as stack:
        servers = list(start_hosts(stack, tmp_path, hosts, REDIS_URL=redis_server.url))
        assert hammer(servers, "/?key=before") == {200: 20, 429: 70}
        redis_server.stop()
        assert hammer(servers, "/?key=during") == {200: 60, 429: 30}
        redis_server.start()
        keys = itertools.count()
        wait_until(lambda: hammer(servers, f"/?key={next(keys)}") == {200: 20, 429: 70})
        for server in servers:
            wait_until(lambda log=lambda s=server: s.log: "Redis is back" in log())
            assert server.log.count("Redis is") == 2, server.log
            assert "Traceback" not in server.log


def test_example_shares_a_devices_burst_between_hosts(redis_server, tmp_path):
    hosts = [("gunicorn-sync", "examples.scan_service.app:app")] * 2
    engine = f"127.0.0.1:{redis_server.spare_port}"  # never asked: these scans name no hash
    with ExitStack() as stack:
        env = {"REDIS_URL": redis_server.url, "REDIS_TIMEOUT": "20s", "ENGINE": engine}
        servers = list(start_hosts(stack, tmp_path, hosts, **env))
        assert hammer(servers, "/scan/realtime", {"X-Device-Id": "one"}) == {400: 20, 429: 40}
