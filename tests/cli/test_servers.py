import http.client
import json
import os
import shutil
import signal
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import serve
from tests.support.waiting import wait_until


def start(directory, workers, **arguments):
    directory.mkdir(exist_ok=True)
    env = {"GUARD": json.dumps({"name": "api", "max_keys": 1000} | arguments)}
    return serve("gunicorn-sync", "tests.cli.app:app", directory, workers=workers, env=env)


def figure(text, name, **labels):
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return next(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_counts_are_the_clients_own_though_workers_are_killed(cli, tmp_path):
    with start(tmp_path, 4) as server:

        def send(number):
            path = ("/daily", "/sms")[number % 2]
            try:
                answer = server.get(path)
                if number % 400 == 200:
                    os.kill(int(server.get("/healthz").body), signal.SIGKILL)
            except (OSError, ValueError, http.client.HTTPException):
                return "lost"
            return path, answer.status

        with ThreadPoolExecutor(8) as pool:
            seen = Counter(pool.map(send, range(1200)))
        wait_until(lambda: server.log.count("Booting worker") > 4)
        stats = cli("status", "--json").json
        scrapes = [cli("metrics").out, *(server.get("/metrics").body.decode() for _ in range(8))]
    requests, lost = stats["requests"], seen["lost"]
    assert lost <= 6
    for counted, expected in [
        (stats["rules"]["daily"]["served"], seen["/daily", 200]),
        (stats["rules"]["daily"]["refused"], seen["/daily", 429]),
        (stats["refusals"]["all"]["refused_elsewhere"], seen["/daily", 429]),
        (stats["refusals"]["all"]["refused_by_view"], seen["/sms", 429]),
        (stats["limiters"]["sms"]["served"], seen["/sms", 200]),
        (requests["served"] - requests["refused_by_view"], seen["/daily", 200] + seen["/sms", 200]),
        (
            requests["refused"] + requests["refused_by_view"],
            seen["/daily", 429] + seen["/sms", 429],
        ),
    ]:
        assert 0 < expected <= counted <= expected + lost
    for text in scrapes:
        assert figure(text, "pyguard_requests_total", outcome="served") == requests["served"]
        refused = figure(text, "pyguard_rule_refusals_total", rule="daily", cause="rate")
        assert refused == stats["rules"]["daily"]["refused"]
        served = figure(text, "pyguard_limiter_decisions_total", outcome="served")
        assert served == stats["limiters"]["sms"]["served"]


def test_changes_reach_every_worker_of_every_host(cli, tmp_path, redis_server, shared_zookeeper):
    fleet = {"name": uuid.uuid4().hex, "redis": redis_server.url}
    fleet["zookeeper"] = shared_zookeeper.hosts
    (rules := tmp_path / "rules.toml").write_text('[[rules]]\nname = "daily"\nrate = "0/day"\n')
    with ExitStack() as stack:
        here, there = (stack.enter_context(start(tmp_path / each, 2, **fleet)) for each in "ab")

        def run(*words):
            return cli(*words, "--state-dir", here.directory / "state")

        def hosts():
            here.get("/"), there.get("/")
            stats = run("status", "--json").json
            return stats["redis"]["hosts"], stats["zookeeper"]["hosts"]

        def all_answer(path, status):
            wait_until(lambda: there.get(path).status == status)
            with ThreadPoolExecutor(4) as pool:
                answers = pool.map(lambda server: server.get(path), [here, there] * 20)
                return {answer.status for answer in answers} == {status}

        wait_until(lambda: hosts() == (2, 2), 60)
        assert run("breaker", "open", "route").out.endswith("on every host.\n")
        assert all_answer("/route", 503)
        run("breaker", "auto", "route")
        assert all_answer("/route", 200)
        for key in [], ["127.0.0.1"]:
            assert all_answer("/once", 429)
            assert run("reset", "once", *key).status == 0
            wait_until(lambda: there.get("/once").status == 200)
        assert run("rules", "push", rules).status == 0
        assert all_answer("/daily", 429)
        run("rules", "clear")
        assert all_answer("/daily", 200)
        assert hosts() == (2, 2)
        assert [each.log.count("published rules apply") for each in (here, there)] == [1, 1]


def test_service_whose_state_was_deleted_is_still_found(cli, tmp_path, state_dir):
    with start(tmp_path, 1) as server:  # one that started later would remake the directory
        assert [server.get("/once").status for _ in range(2)] == [200, 429]
        shutil.rmtree(state_dir)
        assert cli("status").row("once")[1:3] == ["1", "1"]
        assert cli("reset", "once", "-g", "api").status == 0
        assert server.get("/once").status == 200
        assert "no guard" in cli("status", "-g", "other").failure
    assert not state_dir.exists()
