import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress

import httpx
from rich.console import Console

from pyguard import Overload, Rule
from pyguard.cli.dashboard import Dashboard
from pyguard.cli.history import History
from pyguard.clients.httpx import GuardedTransport
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "pyguard.cli"]


def test_json_is_the_guards_own_stats(cli, make_client):
    client = make_client(Rule("daily", rate="2/day", concurrency=3, breaker=True))
    client.guard.limiter("sms", "1/day").allow()
    client.guard.breaker("engine", concurrency=2).force("open")
    client.statuses(3)
    assert cli("status", "--json").json == client.guard.stats()


def test_status_shows_slots_waiters_and_load(cli, make_client):
    client = make_client(Rule("line", concurrency=1, wait=60), overload=Overload(1))
    client.start().admitted()
    client.start()
    wait_until(lambda: cli("status").row("line")[-3:] == ["1/1,", "1", "waiting"])
    assert cli("status").row("Load")[-2:] == ["scale", "1.00"]


def test_status_shows_the_slots_that_an_upstream_has_by_default(cli, make_guard):
    transport = GuardedTransport(make_guard(), httpx.MockTransport(lambda _: httpx.Response(200)))
    with httpx.Client(transport=transport) as client:
        client.get("http://engine.test/")
    assert "0/100" in cli("status").row("http://engine.test:80")


def test_status_says_why_a_breaker_is_open_and_leaves_its_transitions_to_workers(cli, make_guard):
    heard = []
    guard = make_guard()
    slow = guard.breaker("slow", min_calls=1, recovery="1h")
    quick = guard.breaker(
        "quick", min_calls=1, recovery="1ms", on_change=lambda *c: heard.append(c)
    )
    for breaker in slow, quick:
        with breaker.permit() as permit:
            permit.fail()
    wait_until(lambda: "half_open" in cli("status").row("quick"))
    assert " ".join(cli("status").row("slow")[4:9]) == "open its own failures, probes"
    assert 3500 < cli("status", "--json").json["breakers"]["slow"]["until"] - time.time() <= 3600
    assert len(heard) == 1
    assert (quick.state, heard[-1]) == ("half_open", ("quick", "open", "half_open"))


def test_history_gives_rates_and_a_sparkline():
    history = History()
    for second, served in enumerate([0, 0, 2, 142, 212, 5]):  # the last is from a new file
        history.add({"rules": {"a": {"served": served}}}, second * 2)
        if second == 4:
            assert history.rate("rules", "a", "served") == 35
    assert history.sparkline("rules", "a", "served").strip() == "▁▂█▅▁"


def test_top_prints_a_line_of_json_for_each_reading(cli, make_guard):
    make_guard()
    lines = cli("top", "--json", "-n", 2, "-i", 0.05).out.splitlines()
    assert [json.loads(line)["name"] for line in lines] == ["test", "test"]


def test_top_is_live_on_a_terminal_and_ends_on_ctrl_c(make_client):
    client, screen = make_client(Rule("daily", rate="2/day")), bytearray()
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}

    def shows(text):
        client.get()
        with suppress(BlockingIOError):
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    with subprocess.Popen([*COMMAND, "top", "-i", "0.1"], stdout=theirs, env=environment) as top:
        try:
            wait_until(lambda: shows("█"), 60)
            client.guard.close()
            wait_until(lambda: shows("no worker of"))
            top.send_signal(signal.SIGINT)
            wait_until(lambda: shows("\x1b[?1049l"))  # the terminal has its own screen back
            assert top.wait(60) == 0
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)


def test_metrics_are_served_on_loopback_through_a_restart(cli, make_client):
    client = make_client(Rule("daily", rate="2/day"))
    client.get()
    served = 'pyguard_requests_total{guard="test",outcome="served"} 1.0'
    assert served in cli("metrics").out
    assert {"name": "pyguard_keys", "labels": {"guard": "test"}, "value": 1} in (
        cli("metrics", "--json").json
    )
    with subprocess.Popen([*COMMAND, "metrics", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            *_, address, _, port = server.stdout.readline().decode().strip(".\n").split()
            assert address == "127.0.0.1,"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def scrape():
                with opener.open(f"http://127.0.0.1:{port}/metrics") as answer:
                    return answer.read().decode().splitlines()

            assert {served, "pyguard_up 1.0"} <= set(scrape())
            client.guard.close()
            assert scrape()[2:] == ["pyguard_up 0.0"]
            make_client(max_keys=50)
            assert {served, 'pyguard_keys_limit{guard="test"} 50.0'} <= set(scrape())
            assert "cannot listen" in cli("metrics", "--port", port).failure
        finally:
            server.kill()


def test_automatic_concurrency_shows_the_hosts_slots(cli, make_client):
    make_client(Rule("pool", concurrency="auto")).start().admitted()
    assert cli("status").row("pool")[-1] == "1/auto"
    assert 'pyguard_slots_in_use{guard="test",kind="rule",name="pool"} 1.0' in cli("metrics").out


def test_status_names_the_fleets_hosts_and_their_votes(
    cli, make_guard, shared_zookeeper, tmp_path, monkeypatch
):
    url = f"svc:s3cret@{shared_zookeeper.hosts}/{uuid.uuid4().hex}"
    monkeypatch.setattr(socket, "gethostname", lambda: "web-1")
    here = make_guard(zookeeper=url)
    assert "s3cret" not in repr(here._parts.manifest.read())
    assert "set PYGUARD_ZOOKEEPER" in cli("status", "--hosts").failure
    monkeypatch.setenv("PYGUARD_ZOOKEEPER", url)
    assert cli("status", "--hosts", "--json").json["fleet"] == []
    wait_until(lambda: here.stats()["zookeeper"]["connected"])
    monkeypatch.setattr(socket, "gethostname", lambda: "[red]web-2\x1b")
    there = make_guard(zookeeper=url, state_dir=tmp_path / "other")
    with there.breaker("engine", min_calls=1, recovery="1h").permit() as permit:
        permit.fail()
    wait_until(lambda: "engine" in cli("status", "--hosts").out)
    assert [line.split() for line in cli("status", "--hosts").out.splitlines()[-2:]] == [
        [r"[red]web-2\x1b", "engine"],
        ["web-1", "(this", "host)"],
    ]


def test_host_with_no_server_has_no_fleet(cli, make_guard):
    make_guard()
    assert "has no ZooKeeper" in cli("status", "--hosts").failure


def test_top_runs_on_a_terminal_that_has_no_bars(make_guard):
    make_guard(Rule("daily", rate="2/day"))
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    words = [*COMMAND, "top", "-n", "1", "-i", "0.05"]
    assert b"daily" in subprocess.check_output(words, env=environment)


def test_exporter_says_why_it_finds_no_guard(make_guard):
    make_guard()
    words = [*COMMAND, "metrics", "--port", "0", "-g", "tset"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            assert b'did you mean "test"' in server.stdout.readline()
        finally:
            server.kill()


def test_top_keeps_a_rule_to_one_line_of_80_columns(make_client):
    client, history = make_client(Rule("device-by-header", rate="2/day")), History()
    for second in range(30):
        client.get()
        history.add(client.guard.stats(), second)
    with (console := Console(width=80, color_system=None)).capture() as captured:
        console.print(Dashboard(client.guard.stats(), history))
    row = ["device-by-header", "0/s", "▁▁▁▁", "1.0/s", "████", "rate", "0/s", "0/s"]
    assert row in map(str.split, captured.get().splitlines())
