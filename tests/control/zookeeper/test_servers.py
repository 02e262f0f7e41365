import os
import signal

import pytest

from tests.control.fleet.hosts import RULES, calls
from tests.control.fleet.test_servers import start
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gunicorn-sync", ""),
        ("gunicorn-gevent", ""),
        ("gunicorn-preload", ""),
        ("gunicorn-gevent", "--preload"),
        ("uwsgi", ""),
        ("uwsgi", "--lazy-apps"),
        ("uvicorn", ""),
    ],
)
def test_server_is_one_host_of_the_fleet(fleet, zookeeper_proxy, tmp_path, kind, options):
    settings = fleet.options(hosts=zookeeper_proxy.hosts, timeout=60)
    with start(kind, options, tmp_path, settings) as server:
        (elected,) = wait_until(fleet.pids)
        assert server.get("/fail/engine").status == 200
        wait_until(lambda: fleet.pids("votes"))
        assert zookeeper_proxy.open_connections == 1

        # A master that loaded the app may be the elected one, and its workers need it alive.
        os.kill(elected, signal.SIGSTOP if elected == server.process.pid else signal.SIGKILL)
        wait_until(lambda: fleet.pids("votes") != [elected] or server.get("/") is None)
        assert server.get("/force/other").status == 200

        zookeeper_proxy.cut()
        assert {server.get("/route").status for _ in range(20)} == {200}
        other = fleet.host()
        assert other.breaker("other").state == "open"
        calls(other.breaker("route"), 20, fail=True)
        assert other.publish(RULES.format("new") + '\npath = "/new"')
        zookeeper_proxy.restore()
        wait_until(lambda: server.get("/route").status == 503)
        wait_until(lambda: server.get("/new").status == 429)
        assert "Traceback" not in server.log
