"""Real servers under wrk: what the guard takes of their rate, and how fast and exactly it refuses.

Each variant has a server of its own, so that none pays for another's threads or timers.
"""

import json
import statistics
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from benchmarks.callers import ADDRESSES
from benchmarks.report import Row, at_least, at_most
from tests.support.servers import serve

SERVERS = {
    "gunicorn-sync": ("gunicorn", "Flask", "Flask-Limiter"),
    "uwsgi": ("uWSGI", "Flask", "Flask-Limiter"),
    "uvicorn": ("uvicorn", "FastAPI", "slowapi"),
}


def rows_of(name, framework, peer):
    return [
        Row(f"{framework} on {name}, unguarded", f"{name} bare", unit="/s"),
        Row(f"{name}: with a rule, of that", f"{name} rule share", unit="%"),
        Row(
            f"{name}: with a rule, overload and fairness",
            f"{name} overload share",
            target=at_least(90),
            unit="%",
        ),
        Row(f"{name}: with {peer}", f"{name} peer share", unit="%"),
        Row(f"{name}: pyguard's refusals", f"{name} 429", unit="/s"),
        Row(f"{name}: {peer}'s refusals", f"{name} peer 429", unit="/s"),
        Row(
            f"A 429 from {name}, against {peer}",
            f"{name} 429 time",
            f"{name} peer 429 time",
            unit="us",
        ),
    ]


ROWS = [
    *(row for names in SERVERS.values() for row in rows_of(*names)),
    Row("Held at 5,000 a second: asked for", "held asked", unit="/s"),
    Row("Held at 5,000 a second: served", "held served", unit="/s"),
    Row("The same, of what the limit allows", "held share", target=at_most(100), unit="%"),
]

RATE, BURST = 5000, 250  # as in served.py
ROUNDS, HELD_SECONDS = 7, 10
SCRIPT = Path(__file__).with_name("clients.lua")


class Load:
    """Runs wrk against one server. Each run goes on from the client at which the last one ended."""

    def __init__(self, server):
        self.server, self.answers = server, 0
        self.addresses = server.directory / "addresses"
        self.addresses.write_text("\n".join(ADDRESSES))

    def run(self, seconds=1):
        """The seconds that it took, the answers, and the refusals among them."""
        url = "http://{}:{}/scan?sha256={}".format(*self.server.address, "a" * 64)
        command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "-s", SCRIPT, url]
        command += ["--", self.addresses, str(self.answers)]
        result = subprocess.run(command, check=True, capture_output=True)
        microseconds, answers, refusals, errors = json.loads(result.stderr)
        assert errors == 0
        self.answers += answers
        return microseconds / 1e6, answers, refusals

    def per_second(self, *, refused):
        seconds, answers, refusals = self.run()
        assert refusals == (answers if refused else 0)
        return answers / seconds


@contextmanager
def loaded(kind, variant, state_dir, workers=1):
    directory = state_dir / variant.replace(" ", "-")
    directory.mkdir()
    env = {"FRAMEWORK": SERVERS[kind][1], "VARIANT": variant}
    with serve(kind, "benchmarks.served:app", directory, workers=workers, env=env) as server:
        headers = server.get("/scan", {"X-Forwarded-For": "203.0.113.7"}).headers
        assert ("ratelimit" in str(headers).lower()) == (variant != "bare")
        yield Load(server)


def rates_in_turns(kind, variants, state_dir, *, refused):
    """Each round's answers a second, by variant."""
    with ExitStack() as stack:
        loads = {each: stack.enter_context(loaded(kind, each, state_dir)) for each in variants}
        for load in loads.values():
            for address in ADDRESSES if refused else ():  # each spends its only token
                assert load.server.get("/scan", {"X-Forwarded-For": address}).status == 200
            while load.answers < len(ADDRESSES):  # to warm up
                load.run()
        return [
            {variant: load.per_second(refused=refused) for variant, load in loads.items()}
            for _ in range(ROUNDS)
        ]


@pytest.mark.parametrize("kind", SERVERS)
def test_share_of_the_unguarded_rate(figures, state_dir, kind):
    name, variants = SERVERS[kind][0], ["rule", "bare", "overload", "peer"]
    rounds = rates_in_turns(kind, variants, state_dir, refused=False)
    figures[f"{name} bare"] = statistics.median(rates["bare"] for rates in rounds)
    for variant in variants:
        shares = [rates[variant] / rates["bare"] for rates in rounds]
        figures[f"{name} {variant} share"] = statistics.median(shares)


@pytest.mark.parametrize("kind", SERVERS)
def test_refusals_a_second(figures, state_dir, kind):
    name, variants = SERVERS[kind][0], ["429", "peer 429"]
    rounds = rates_in_turns(kind, variants, state_dir, refused=True)
    for variant in variants:
        figures[f"{name} {variant}"] = rate = statistics.median(rates[variant] for rates in rounds)
        figures[f"{name} {variant} time"] = 1 / rate


def test_limit_is_held(figures, state_dir):
    with loaded("uwsgi", "held", state_dir, workers=2) as load:
        seconds, answers, refusals = load.run(HELD_SECONDS)
    assert refusals > answers / 10
    figures["held asked"] = answers / seconds
    figures["held served"] = (answers - refusals - BURST) / seconds
    figures["held share"] = (answers - refusals) / (BURST + RATE * seconds)
