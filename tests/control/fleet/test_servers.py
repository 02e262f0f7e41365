import json
import os

import pytest

from tests.support.servers import serve
from tests.support.waiting import wait_until


def start(kind, options, directory, settings):
    app = "tests.control.fleet.app:" + ("asgi" if kind == "uvicorn" else "wsgi")
    env = {"OPTIONS": json.dumps(settings)}
    return serve(kind, app, directory, workers=2, env=env, options=options.split())


@pytest.mark.parametrize("server", ["gunicorn-gevent --preload", "uwsgi", "uvicorn"])
def test_server_votes_and_obeys(fleet, tmp_path, server):
    kind, _, options = server.partition(" ")
    other = fleet.host()
    with start(kind, options, tmp_path, fleet.options()) as running:
        assert running.get("/fail/engine").status == 200
        wait_until(lambda: other.breaker("engine", quorum=1).state == "open")
        assert other.breaker("route").force("open")
        wait_until(lambda: running.get("/route").status == 503)
        assert "Traceback" not in running.log


@pytest.mark.parametrize("kind", ["gunicorn-preload", "uwsgi"])
def test_workers_that_are_recycled_all_the_time_keep_answering(fleet, tmp_path, kind):
    options = "--max-requests 1" + " --min-worker-lifetime 0" * (kind == "uwsgi")
    with start(kind, options, tmp_path, fleet.options()) as server:
        pids = {server.get(f"/force/{n}").body for n in range(8)}
        assert len(pids) > 2
        assert len(fleet.children("overrides")) == 8


def test_master_of_uwsgi_runs_no_thread(fleet, tmp_path):
    """It forks without the GIL. If a thread held that just then, the worker would never run."""
    with start("uwsgi", "", tmp_path, fleet.options()) as server:
        wait_until(lambda: fleet.children("hosts"))
        assert len(os.listdir(f"/proc/{server.process.pid}/task")) == 1
