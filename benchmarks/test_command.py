"""What it costs to look at a guard, and how soon the command's orders are in force."""

import importlib
import itertools
import shutil
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from werkzeug.test import create_environ

from benchmarks.callers import HEADERS, LOOSE
from benchmarks.report import Row, under
from benchmarks.test_middleware import ADDRESS, wsgi_app
from pyguard import Guard, Rule
from pyguard._control.reports import pack
from pyguard.cli.fleet_view.differences import differences
from pyguard.cli.fleet_view.shapes import read_report
from pyguard.cli.fleet_view.survey import Host
from pyguard.cli.fleet_view.totals import add_up
from pyguard.metrics import GuardCollector
from pyguard.middleware import WSGIMiddleware
from tests.support.clients import WSGIClient
from tests.support.processes import shared_numbers, workers
from tests.support.servers import ROOT
from tests.support.waiting import wait_until
from tests.support.zookeeper import ZooKeeperServer

__all__ = ["workers"]

ORDERS = ["breaker open", "reset", "rules push"]
ROWS = [
    Row("`pyguard status`, full table, with start-up", "status", target=under(300), unit="ms"),
    Row("The same with `--json`", "status --json", target=under(300), unit="ms"),
    Row("A scrape in a worker, full table", "scrape", target=under(300), unit="ms"),
    Row("A full report of 10 rules with 100 keys each, in the elected worker", "report", unit="ms"),
    Row("Its size in the store", "report size", unit="B"),
    Row("Reading and adding up 100 of them, in the command", "100 reports", unit="ms"),
    *(
        Row(f"`{order}` typed, to all workers of 2 hosts: worst", order, None, under(1000), "ms")
        for order in ORDERS
    ),
    Row("Counters' share of WSGIMiddleware's cost", "counters", target=under(10), unit="%"),
]

ROUNDS = 7


def command(state_dir, *words):
    program = [sys.executable, "-m", "pyguard.cli", "--state-dir", state_dir]
    subprocess.run([*program, *words], check=True, stdout=subprocess.DEVNULL)


def median_time(function):
    return statistics.median(timeit.repeat(function, number=1, repeat=ROUNDS))


def test_looking(figures, make_guard, state_dir):
    guard = make_guard(*(Rule(f"rule {number}", rate="1/day") for number in range(10)))
    assert all(map(guard.limiter("keys", "1/day").allow, range(1_000_000)))
    assert guard.stats()["keys"]["in_use"] > 500_000
    registry = CollectorRegistry()
    registry.register(GuardCollector(guard))
    figures["status"] = median_time(lambda: command(state_dir, "status"))
    figures["status --json"] = median_time(lambda: command(state_dir, "status", "--json"))
    figures["scrape"] = median_time(lambda: generate_latest(registry))


def test_fleet_reports(figures, make_guard):
    guard = make_guard(*(Rule(f"rule {number}", rate="1/day") for number in range(10)))
    client = WSGIClient(guard)
    for number in range(100):
        client.statuses(3, peer=f"203.0.113.{number}")

    def report():
        return pack({"state": "running", "hostname": "web"} | guard._parts.report())

    def add_hundred():
        hosts = [Host(str(it), str(it), "running", 0, read_report(data), []) for it in range(100)]
        assert add_up(hosts)["requests"]["served"] == 100 * 100
        differences(hosts, None)

    figures["report"], data = median_time(report), report()
    figures["report size"] = len(data)
    figures["100 reports"] = median_time(add_hundred)


@pytest.mark.parametrize("order", ORDERS)
def test_orders(figures, state_dir, redis_server, workers, order):
    (rules := state_dir / "rules.toml").write_text('[[rules]]\nname = "r"\nrate = "0/day"')
    do, undo = {
        "breaker open": (["breaker", "open", "r"], ["breaker", "auto", "r"]),
        "reset": (["reset", "r"], None),
        "rules push": (["rules", "push", rules], ["rules", "clear"]),
    }[order]
    # When each worker last had its usual answer, and when the one that the order brings.
    usual, changed = shared_numbers(4), shared_numbers(4)

    def work(number, zookeeper):
        rule = Rule("r", rate=LOOSE if undo else "1/day", breaker=True)
        fleet = {"redis": redis_server.url, "zookeeper": zookeeper}
        guard = Guard("bench", [rule], state_dir=state_dir / "ab"[number % 2], **fleet)
        app = WSGIMiddleware(wsgi_app, guard)
        environ = create_environ(environ_base={"REMOTE_ADDR": f"203.0.113.{number}"})
        wait_until(lambda: guard.stats()["zookeeper"]["hosts"] == 2, 60)

        def note(status, headers):
            is_served = status.startswith("200")
            times = usual if is_served == bool(undo) else changed
            if times is usual or changed[number] == 0:
                times[number] = time.monotonic_ns()

        while True:
            b"".join(app(environ.copy(), note))
            time.sleep(0.005)

    delays = []
    with ZooKeeperServer() as server:
        for number in range(4):
            workers.start(work, number, server.hosts)
        for pause in range(ROUNDS):
            since = time.monotonic_ns()
            wait_until(lambda since=since: min(usual) > since, 60)
            time.sleep(pause / ROUNDS)  # out of step with how long refusals are remembered
            for number in range(4):
                changed[number] = 0
            typed = time.monotonic_ns()
            command(state_dir / "a", *do)
            wait_until(lambda: all(changed))
            delays.append((max(changed) - typed) / 1e9)
            if undo:
                command(state_dir / "a", *undo)
    figures[order] = max(delays)


@pytest.fixture
def counting(tmp_path, monkeypatch):
    """counting.pyx, compiled against the core's own inline functions."""
    native = tmp_path / "include/pyguard/_native"
    shutil.copytree(ROOT / "_native", native, ignore=shutil.ignore_patterns("*.so"))
    (native.parent / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("counting.pyx"), tmp_path)
    build = f"""
import runpy, setuptools, Cython.Build
ours = runpy.run_path({str(ROOT / "setup.py")!r})
module = setuptools.Extension(
    "counting", ["counting.pyx"], include_dirs=[{str(native / "base")!r}],
    extra_compile_args=ours["FLAGS"])
modules = Cython.Build.cythonize(
    module, include_path=["include"], compiler_directives=ours["DIRECTIVES"])
setuptools.setup(script_args=["-q", "build_ext", "-i"], packages=[], ext_modules=modules)
"""
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("counting")


def test_counters(figures, make_guard, counting):
    guard, calls = make_guard(Rule("address", rate=LOOSE)), 200_000
    environ = create_environ(headers=HEADERS, environ_base={"REMOTE_ADDR": ADDRESS})

    def serve(app):
        def start_response(status, headers):
            pass

        for _ in itertools.repeat(None, calls):
            app(environ, start_response)

    guarded, record = (
        WSGIMiddleware(wsgi_app, guard),
        guard._parts.registry.record("rule", "address"),
    )
    added = median_time(lambda: serve(guarded)) - median_time(lambda: serve(wsgi_app))
    figures["counters"] = median_time(lambda: counting.count_served(record, calls)) / added
    assert guard.stats()["requests"]["served"] == 2 * ROUNDS * calls
