"""The time and peak memory of ``pyguard replay``, in a process of its own.

REPLAY_LINES=20000 tries it on a small log. The time is then scaled to a million lines.
"""

import json
import os
import random
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from benchmarks.report import Row, under

MILLION = 1_000_000
LINES = int(os.environ.get("REPLAY_LINES", MILLION))
# Each case's format, its number of clients, and its length in LINES.
CASES = {
    "combined, 50,000 clients": ("combined", 50_000, 1),
    "JSON, 50,000 clients": ("json", 50_000, 1),
    "combined, each line a new client": ("combined", 2**24, 1),
    "the same, over three million lines": ("combined", 2**24, 3),
}
ROWS = [
    row
    for case in CASES
    for row in (
        Row(f"`pyguard replay`, {case}: a million lines", f"{case} time", None, under(30), "s"),
        Row("Its peak memory", f"{case} memory", unit="MB"),
    )
]

RULES = """
name = "shop"
exempt = ["/healthz"]
rules = [
    {name = "address", rate = "100/minute"},
    {name = "login", path = "/login", methods = "POST", rate = "5/minute", ban = "5m"},
    {name = "search", path = "/search", key = "query:key", rate = "50/hour", shadow = true},
]
"""
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0"
# A child's peak memory would start from that of the process that forked it, so it reads its own.
PROGRAM = """
import re, sys
from pyguard.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""


def lines(form, clients, count):
    """300 requests a second, up to 2 s out of order. One client sends 2% of them."""
    chance = random.Random(1)
    for number in range(count):
        date = datetime.fromtimestamp(1_772_452_800 + number / 300 - 2 * chance.random(), UTC)
        who = 0 if chance.random() < 0.02 else chance.randrange(clients)
        client = f"10.{who >> 16}.{who >> 8 & 255}.{who & 255}"
        others = ["POST /login", f"GET /search?q=a%20b&key=k{who}", "GET /healthz"]
        request = chance.choice([f"GET /items/{number}"] * 7 + others) + " HTTP/1.1"
        if form == "combined":
            yield f'{client} - - [{date:%d/%b/%Y:%H:%M:%S %z}] "{request}" 200 512 "-" "{AGENT}"\n'
        else:
            record = {"time": date.isoformat(), "remote_addr": client, "request": request}
            record |= {"status": 200, "body_bytes_sent": 512, "request_time": 0.012}
            yield json.dumps(record | {"http_referer": "", "http_user_agent": AGENT}) + "\n"


@pytest.mark.parametrize("case", CASES)
def test_replay(figures, tmp_path, case):
    form, clients, times = CASES[case]
    rules, log, count = tmp_path / "rules.toml", tmp_path / "access.log", times * LINES
    rules.write_text(RULES)
    with log.open("w") as file:
        file.writelines(lines(form, clients, count))
    words = [sys.executable, "-c", PROGRAM, "replay", rules, log, "--json"]
    start = time.perf_counter()
    done = subprocess.run(words, capture_output=True, check=True)
    figures[f"{case} time"] = (time.perf_counter() - start) * MILLION / count
    figures[f"{case} memory"] = int(done.stderr) * 1024
    log.unlink()
    found = json.loads(done.stdout)
    assert found["requests"]["total"] == count
    assert found["rules"]["address"]["top"][0]["key"] == "10.0.0.0"
