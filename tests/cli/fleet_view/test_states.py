"""A host is running, idle, stopped or silent, and only one that has failed is called silent."""

import json
import signal
import time

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from pyguard import Rule
from pyguard._control import goodbye, reporter, sync_loop
from pyguard._control.redis import store
from pyguard._runtime import activity
from pyguard.cli.fleet_view import survey
from pyguard.middleware import ASGIMiddleware
from tests.cli.fleet_view.conftest import id_of, only_redis, only_zookeeper
from tests.control.fleet.hosts import connected
from tests.support.clients import WSGIClient
from tests.support.released import ReleasedWorker
from tests.support.servers import serve
from tests.support.waiting import wait_until

NAMED = "import socket; socket.gethostname = lambda: {!r}\n"
GEVENT = "import gevent.monkey; gevent.monkey.patch_all()\n"


def start(view, name, prelude="", **options):
    """A process of the host of that name, once the host has reported."""
    worker = view.fleet.worker(name, prelude=prelude + NAMED.format(name), **options)
    worker.run("guard.limiter('sms', '9/day').allow('k')")
    worker.host = worker.eval("f'{guard._parts.attachment.host.identity:016x}'")
    wait_until(lambda: view.stored(worker.host))
    return worker


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_host_that_fails_is_silent_and_not_counted(view, monkeypatch, fault):
    view.host("well")
    worker = start(view, "ill")
    assert view.stats()["limiters"]["sms"]["served"] == 1
    getattr(worker, fault)()
    monkeypatch.setattr(survey, "_WAIT_SECONDS", 0.3)
    wait_until(lambda: view.states() == {"ill": "silent", "well": "running"})
    assert view.stats()["limiters"] == {}
    assert "Silent: ill" in view.run().out
    if fault == "freeze":
        worker.thaw()
        wait_until(lambda: view.states()["ill"] == "running")


def test_host_that_is_cut_off_is_silent_until_it_is_back(view, proxy, impatient):
    view.host("far", hosts=proxy.hosts)
    proxy.cut()
    assert view.states() == {"far": "silent"}
    proxy.restore()
    wait_until(lambda: view.states() == {"far": "running"})


PATIENT = "from pyguard._control import goodbye; goodbye._WAIT_SECONDS = 15\n"


@pytest.mark.parametrize("prelude", ["", GEVENT], ids=["threads", "gevent"])
def test_host_that_exits_has_stopped(view, prelude):
    assert start(view, "done", prelude + PATIENT).exit() == ""
    assert view.states() == {"done": "stopped"}


@pytest.mark.parametrize("kind", ["gunicorn-preload", "uvicorn"])
def test_server_that_is_told_to_end_has_stopped(view, tmp_path, kind):
    app = "tests.cli.fleet_view.app:" + ("asgi" if kind == "uvicorn" else "wsgi")
    env = {"OPTIONS": json.dumps(view.fleet.options())}
    with serve(kind, app, tmp_path, workers=1, env=env) as server:
        wait_until(lambda: list(view.states().values()) == ["running"])
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
    assert list(view.states().values()) == ["stopped"]


def test_lifespan_outside_uvicorn_does_not_stop_the_host(view):
    with TestClient(ASGIMiddleware(Starlette(), guard := view.host("web"))):
        pass
    assert (guard._parts.goodbye.is_due, view.stored(guard)["state"]) == (False, "running")


def test_guard_that_is_closed_has_stopped_and_is_soon_forgotten(view, monkeypatch):
    monkeypatch.setattr(goodbye, "_WAIT_SECONDS", 20)
    view.host("done").close()
    assert view.states() == {"done": "stopped"}
    monkeypatch.setitem(survey._LISTED_FOR, "stopped", 0.001)
    monkeypatch.setattr(survey, "_WAIT_SECONDS", 0.1)
    wait_until(lambda: view.states().get("done") != "stopped")


def test_host_runs_on_when_only_its_elected_worker_exits(view, monkeypatch):
    elected, _ = start(view, "web", PATIENT), start(view, "web")
    elected.exit()
    monkeypatch.setattr(survey, "_HANDOVER", 20)
    stats = view.stats()
    assert (stats["hosts"][0]["state"], stats["limiters"]["sms"]["served"]) == ("running", 2)


def test_child_of_the_elected_worker_exits_without_waiting_for_it(view):
    worker = start(view, "web", PATIENT)
    worker.run("""
        import os
        if not (child := os.fork()):
            os._exit(guard._parts.goodbye.is_owed)
    """)
    assert worker.eval("os.waitpid(child, 0)[1], guard._parts.goodbye.is_owed") == (0, True)


@pytest.mark.parametrize("fault", ["stall", "cut"])
def test_exit_does_not_hang_on_a_dead_store(view, proxy, fault):
    forever = "from pyguard._control.redis import store; store._CALL_SECONDS = 3600\n"
    forever += "from pyguard._control.zookeeper import session; session._CALL_SECONDS = 3600\n"
    worker = start(view, "far", forever, hosts=proxy.hosts)
    getattr(proxy, fault)()
    assert "Traceback" not in worker.exit()
    assert view.stored(worker.host)["state"] == "running"


def test_dates_of_hosts_and_of_the_command_play_no_part(view, monkeypatch):
    for name, days in ("ahead", 400), ("behind", -400):
        start(view, name, f"import time; time.time = lambda t=time.time: t() + {days * 86400}\n")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
    assert [(it["state"], it["age"]) for it in view.stats()["hosts"]] == [("running", 0)] * 2


def test_host_sends_only_signs_of_life_until_it_is_asked(view, monkeypatch):
    guard = view.host("web")
    assert view.stored(guard) == {"format": 1, "state": "running", "hostname": "web"}
    view.stats()
    assert "stats" in view.stored(guard)
    monkeypatch.setattr(reporter, "_HEARTBEAT", 0.1)
    wait_until(lambda: "stats" not in view.stored(guard))


def test_host_that_shows_life_but_has_yet_to_answer_is_not_silent(view, monkeypatch):
    monkeypatch.setattr(reporter, "_SHORTEST_GAP", 3600)
    view.host("new")
    view.stats()
    monkeypatch.setattr(reporter, "_HEARTBEAT", 0)
    monkeypatch.setattr(survey, "_WAIT_SECONDS", 0.3)
    wait_until(lambda: "Not counted: new: it has only just started" in view.run().out)


def test_job_that_ends_at_once_leaves_no_report(view, monkeypatch):
    monkeypatch.setattr(reporter, "_FIRST_HEARTBEAT", 3600)
    view.fleet.settle(guard := view.fleet.host())
    host = id_of(guard)
    guard.close()
    assert view.stored(host) is None


def test_hosts_answer_after_the_store_has_lost_its_data(view):
    view.host("web")
    view.stats()
    view.fleet.lose_tree()
    wait_until(lambda: view.states() == {"web": "running"})


@only_redis
def test_idle_host_is_counted_and_makes_no_call_even_when_asked(view, monkeypatch):
    guard = view.host("quiet", Rule("all", rate="9/day"))
    WSGIClient(guard).statuses(3)
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: not connected(guard))
    senders, run = [], store.Client.run

    def note(*given):
        senders.append(sync_loop.in_sync_loop.get())
        return run(*given)

    monkeypatch.setattr(store.Client, "run", note)
    readings = view.run("top", "--json", "-n", 5, "-i", 0.1).out.splitlines()
    stats = json.loads(readings[-1])
    assert (stats["hosts"][0]["state"], stats["requests"]["served"]) == ("idle", 3)
    assert set(senders) == {False}
    monkeypatch.setattr(activity, "IDLE_SECONDS", 60)
    WSGIClient(guard).get("/")
    wait_until(lambda: view.stats()["requests"]["served"] == 4)
    assert view.states() == {"quiet": "running"}


@only_redis
def test_idle_host_sends_no_report_for_each_scrape(view, monkeypatch):
    guard, rests, rest = view.host("quiet"), [], reporter.Reporter.rest
    monkeypatch.setattr(reporter.Reporter, "rest", lambda self: rests.append(rest(self)))
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: rests)
    stored = view.fleet.client.hgetall("pyguard:1:test:reports")
    guard._parts.publisher.control.wake()  # as a command does when it attaches
    wait_until(lambda: len(rests) > 1)
    assert view.fleet.client.hgetall("pyguard:1:test:reports") == stored


@only_redis
def test_idle_host_that_is_closed_has_stopped(view, monkeypatch):
    guard = view.host("quiet")
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: not connected(guard))
    guard.close()
    wait_until(lambda: view.states() == {"quiet": "stopped"})


@only_redis
def test_host_that_goes_idle_in_an_outage_says_so_afterwards(view, proxy, monkeypatch):
    monkeypatch.setattr(sync_loop, "_SOONER", 0.2)
    guard, rests, rest = view.host("quiet", hosts=proxy.hosts), [], reporter.Reporter.rest
    monkeypatch.setattr(reporter.Reporter, "rest", lambda self: rests.append(rest(self)))
    proxy.cut()
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: len(rests) > 1)
    assert view.stored(guard)["state"] == "running"
    proxy.restore()
    wait_until(lambda: view.stored(guard)["state"] == "idle")


@only_redis
def test_host_whose_first_report_had_no_reply_says_later_that_it_is_idle(view, proxy, monkeypatch):
    send, rests, rest = store.RedisControlStore.send_report, [], reporter.Reporter.rest

    def lose_the_reply(*given):
        send(*given)
        monkeypatch.setattr(store.RedisControlStore, "send_report", send)
        proxy.cut()
        raise ConnectionResetError

    monkeypatch.setattr(sync_loop, "_SOONER", 0.2)
    monkeypatch.setattr(store.RedisControlStore, "send_report", lose_the_reply)
    monkeypatch.setattr(reporter.Reporter, "rest", lambda self: rests.append(rest(self)))
    guard = view.host("quiet", hosts=proxy.hosts)
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: rests)
    proxy.restore()
    wait_until(lambda: view.stored(guard)["state"] == "idle")


@only_redis
def test_idle_host_is_not_blamed_for_rules_that_it_has_yet_to_fetch(view, monkeypatch):
    guard = view.host("quiet")
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    wait_until(lambda: not connected(guard))
    worker = start(view, "busy")
    assert worker.eval("guard.publish('[semaphores.pool]\\nlimit = 1')")
    assert [(it["published"], it["differences"]) for it in view.stats()["hosts"]] == [
        (True, []),
        (False, []),
    ]


@only_zookeeper
def test_host_of_the_release_is_listed_and_is_not_disturbed(view, impatient):
    new = view.host("new")
    with ReleasedWorker() as old:
        old.run(f"""
            import logging, socket
            socket.gethostname, said = lambda: "old", []
            logging.getLogger("pyguard").addFilter(lambda record: said.append(record.getMessage()))
            guard = Guard("test", **{view.fleet.options()!r})
            guard.stats()
        """)
        wait_until(lambda: view.states() == {"new": "running", "old": "unreported"})
        assert "Not counted: old: no report" in view.run().out
        assert old.eval("said") == []
        assert old.eval("guard.breaker('engine').force('open')")
        wait_until(lambda: new.breaker("engine").state == "open")
    assert view.fleet.children("reports") == [f"v1.{id_of(new)}"]


@only_redis
def test_host_of_the_release_shares_redis_with_the_reports(view):
    new = view.host("new")
    with ReleasedWorker() as old:
        old.run(f"sms = Guard('test', **{view.fleet.options()!r}).limiter('reports', '1/day')")
        assert view.states() == {"new": "running"}
        assert old.eval("[sms.allow('k'), sms.allow('k')]") == [True, False]
    assert view.stored(new)["state"] == "running"
