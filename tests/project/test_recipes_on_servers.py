"""The recipes for Celery, Kubernetes and serverless, on hosts that have only Redis in common."""

import json
import os
import re
import signal
import subprocess
import sysconfig
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis
import yaml
from celery import Celery

from pyguard.cli import main
from tests.project.recipes import blocks, commands, load
from tests.support.processes import forking
from tests.support.servers import ROOT, TIMEOUT, serve
from tests.support.waiting import wait_until


@contextmanager
def running(program, *arguments, env, **options):
    command = [Path(sysconfig.get_path("scripts"), program), *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | env
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_celery_workers_share_the_rate_and_the_slots(redis_server, tmp_path, capsys):
    def has_waiter():
        assert main(["status", "--json", "--state-dir", str(tmp_path / "a")]) == 0
        return json.loads(capsys.readouterr().out)["semaphores"]["partner"]["waiting"]

    broker = f"{redis_server.url}/1"
    with ExitStack() as stack:
        notes = stack.enter_context(redis.Redis(*redis_server.address, db=2))
        sender = stack.enter_context(Celery(broker=broker, set_as_current=False))
        for host in "ab":
            env = {"PYGUARD_REDIS": redis_server.url, "CELERY_BROKER_URL": broker}
            env["PYGUARD_STATE_DIR"] = str(tmp_path / host)
            options = ["-c2", f"-Q{host}", f"-n{host}", "--without-gossip", "--without-mingle"]
            app = "tests.project.recipe_jobs"
            stack.enter_context(running("celery", "-A", app, "worker", *options, env=env))
            sender.send_task("recipe.send_order", [0], queue=host)
        wait_until(lambda: notes.get("running") == b"2", TIMEOUT)  # both hosts are up

        for order in range(1, 15):
            sender.send_task("recipe.send_order", [order], queue="ab"[order % 2])
        wait_until(has_waiter, TIMEOUT)
        notes.rpush("end", *range(16))
        wait_until(lambda: notes.llen("called") + notes.hlen("retried") >= 16, TIMEOUT)

        assert (notes.llen("called"), notes.hlen("retried")) == (10, 6)
        assert max(map(int, notes.lrange("together", 0, -1))) == 2
        assert all(0 < float(delay) <= 2 * 36 for delay in notes.hvals("retried"))


POD = yaml.safe_load(*blocks("kubernetes", "yaml"))["spec"]["template"]["spec"]
APP, SIDECAR = POD["containers"]
PROBE = APP["readinessProbe"]["httpGet"]["path"]


def pod(directory, url):
    """The app's container. A busy machine must not make it shed requests, or give up on Redis."""
    directory.mkdir(exist_ok=True)
    program, app = APP["command"][:2]
    (directory / f"{app.partition(':')[0]}.py").write_text(
        "from tests.project.recipes import load\n"
        "app = load('kubernetes', redis_timeout=30, overload={'max_wait': 60}).app"
    )
    env = {variable["name"]: url for variable in APP["env"]}
    return serve(f"{program}-sync", app, directory, workers=2, ready=PROBE, env=env)


def test_pods_share_limits_and_blocks_and_stay_ready_without_redis(redis_server, tmp_path):
    with pod(tmp_path / "a", redis_server.url) as a, pod(tmp_path / "b", redis_server.url) as b:
        assert {each.get("/").status for each in [a, b] * 50} == {404}
        assert 429 in [each.get("/").status for each in [a, b] * 2]

        [block] = commands("kubernetes")
        block = [word.replace("203.0.113.7", "127.0.0.1") for word in block]
        assert main([*block, "--state-dir", str(tmp_path / "a/state")]) == 0
        wait_until(lambda: b.get("/").status == 403)

        redis_server.stop()
        assert [each.get(PROBE).status for each in (a, b)] == [200, 200]


def test_sidecar_may_start_first_and_the_volume_outlives_the_app(tmp_path):
    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=TIMEOUT) as answer:
            return answer.read().decode()

    assert APP["volumeMounts"] == SIDECAR["volumeMounts"]
    here = {"9464": "0", "0.0.0.0": "127.0.0.1"}
    command = [here.get(word, word) for word in SIDECAR["command"]]
    with running(*command, env={}, stdout=subprocess.PIPE, text=True) as sidecar:
        port = re.search(r"port (\d+)", sidecar.stdout.readline())[1]
        assert "\npyguard_up 0.0" in scrape()
        for served in (1, 2):
            with pod(tmp_path, "") as app:
                app.get("/")
                assert f'requests_total{{guard="shop",outcome="served"}} {served}.0' in scrape()

    used = sum(file.stat().st_blocks * 512 for file in (tmp_path / "state").iterdir())
    room = int(POD["volumes"][0]["emptyDir"]["sizeLimit"].removesuffix("Mi")) * 2**20
    assert 0 < 2 * used <= room


class Instance:
    """A function's process, which is stopped whenever it has no request."""

    def __init__(self, workers, **settings):
        self._events, theirs = forking.Pipe()
        self._worker = workers.start(self._run, theirs, settings)

    @staticmethod
    def _run(events, settings):
        handler = load("serverless", **settings).handler
        while True:
            events.send(handler(events.recv(), None)["statusCode"])

    def status(self, address="203.0.113.7", forged="192.0.2.1"):
        """The event is that of API Gateway's HTTP API."""
        http = {"method": "GET", "path": "/", "sourceIp": address}
        headers = {"x-forwarded-for": f"{forged}, {address}"}
        self._events.send({"version": "2.0", "headers": headers, "requestContext": {"http": http}})
        self._worker.resume()
        assert self._events.poll(TIMEOUT), self._worker.result()
        self._worker.stop()
        return self._events.recv()


@pytest.fixture
def instance(workers, redis_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PYGUARD_REDIS", redis_server.url)
    return lambda: Instance(workers, state_dir=tmp_path / str(len(workers)), redis_timeout=30)


def test_frozen_and_new_instances_share_one_limit(instance):
    statuses = [
        each.status(forged=f"192.0.2.{n}") for n, each in enumerate([instance(), instance()] * 11)
    ]
    assert statuses == [404] * 20 + [429] * 2
    new = instance()
    assert [new.status(), new.status("203.0.113.8")] == [429, 404]


def test_instance_whose_connection_was_closed_while_frozen_asks_redis(instance, redis_server):
    sleeper, busy = instance(), instance()
    assert {sleeper.status(), *(busy.status() for _ in range(19))} == {404}
    redis_server.command("CLIENT", "KILL", "TYPE", "normal")
    assert sleeper.status() == 429


def test_each_instance_allows_the_whole_rate_while_redis_is_down(instance, redis_server):
    redis_server.stop()
    for each in (instance(), instance()):
        assert [each.status() for _ in range(21)] == [404] * 20 + [429]
