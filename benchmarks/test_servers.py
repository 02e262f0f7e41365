"""Real servers under wrk: what the guard takes of their rate, and how exactly it holds a limit."""

import json
import statistics
import subprocess

import pytest

from benchmarks.report import Row, at_least, at_most
from tests.support.servers import serve

SERVERS = {"gunicorn-sync": "gunicorn", "uwsgi": "uWSGI"}
ROWS = [
    *(
        row
        for name in SERVERS.values()
        for row in (
            Row(f"Flask on {name}, unguarded", f"{name} bare", unit="/s"),
            Row(f"{name}: guarded, of that", f"{name} open", target=at_least(98), unit="%"),
            Row(f'{name}: guarded with headers="none"', f"{name} mute", unit="%"),
            Row(f"{name}: unguarded, with the same two headers", f"{name} head", unit="%"),
        )
    ),
    Row("Held at 5,000 a second: asked for", "held asked", unit="/s"),
    Row("Held at 5,000 a second: served", "held served", unit="/s"),
    Row("The same, of what the limit allows", "held share", target=at_most(100), unit="%"),
]

RATE, BURST = 5000, 250  # as in served.py
ROUNDS, HELD_SECONDS = 9, 10
LANES = ["open", "bare", "mute", "head"]
READY = "/bare/realtime"
REPORT = """
done = function(summary)
    local errors = summary.errors
    io.stderr:write(string.format("[%d, %d, %d, %d]", summary.duration, summary.requests,
        errors.status, errors.connect + errors.write + errors.timeout))
end
"""


def wrk(server, lane, seconds):
    """The seconds that it took, the answers, and the refusals among them."""
    script = server.directory / "report.lua"
    script.write_text(REPORT)
    url = "http://{}:{}/{}/realtime?sha256={}".format(*server.address, lane, "a" * 64)
    command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "-H", "X-Device-Id: 7", "-s", script, url]
    result = subprocess.run(command, check=True, capture_output=True)
    microseconds, answers, refusals, errors = json.loads(result.stderr)
    assert errors == 0
    return microseconds / 1e6, answers, refusals


def per_second(server, lane):
    seconds, answers, refusals = wrk(server, lane, 1)
    assert refusals == 0
    return answers / seconds


@pytest.mark.parametrize("kind", SERVERS)
def test_share_of_the_unguarded_rate(figures, state_dir, kind):
    with serve(kind, "benchmarks.served:app", state_dir, workers=1, ready=READY) as server:
        assert "RateLimit" in server.get("/open/realtime").headers
        assert "RateLimit" not in server.get("/bare/realtime").headers
        rounds = [{lane: per_second(server, lane) for lane in LANES} for _ in range(ROUNDS)]
    for lane in LANES:
        shares = [rates[lane] / (1 if lane == "bare" else rates["bare"]) for rates in rounds]
        figures[f"{SERVERS[kind]} {lane}"] = statistics.median(shares)


def test_limit_is_held(figures, state_dir):
    with serve("uwsgi", "benchmarks.served:app", state_dir, workers=2, ready=READY) as server:
        seconds, answers, refusals = wrk(server, "held", HELD_SECONDS)
    assert refusals > answers / 10
    figures["held asked"] = answers / seconds
    figures["held served"] = (answers - refusals - BURST) / seconds
    figures["held share"] = (answers - refusals) / (BURST + RATE * seconds)
