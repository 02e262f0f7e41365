"""A replay of a real server's log agrees with the guard that served its requests."""

import random
import re
from collections import Counter

from tests.cli.replay.logs import rule
from tests.support.servers import ROOT, read_answer, serve
from tests.support.waiting import wait_until

PAGE = (ROOT / "docs/guide/replay.md").read_text()
# So slow that no token comes back during the test.
RULES = (
    'name = "api"\nexempt = ["/healthz"]\nblocks = ["203.0.113.9"]\n'
    'trusted_proxies = ["127.0.0.1"]\nmax_keys = 1000\n'
    + rule("address", "100/year")
    + rule("login", "3/year", path="/login", methods="POST", ban="1h", ban_after=2)
    + rule("team", "4/year", path="/teams/<team>", key="param:team", per_key={"7": "9/year"})
    + rule("search", "5/year", path="/search", key="query:q", cost=2)
    + rule("trial", "10/year", shadow=True)
)
TARGETS = ["/login", "//l%6Fgin/", "/teams/7", "/teams/007", "/teams/%C3%A9", '/teams/a"b', "/"]
TARGETS += ["/search?q=a+b", "/search?q=a%20b", "/search", "/healthz"]
REQUESTS = 250


def compare(cli, tmp_path, kind, app, options, fields=()):
    chance, statuses = random.Random(1), Counter()
    with serve(
        kind, f"tests.cli.replay.apps:{app}", tmp_path, workers=1, options=options
    ) as server:
        for _ in range(REQUESTS):
            headers = {
                "X-Forwarded-For": chance.choice(["203.0.113.1", "x, 2001:db8::1", "203.0.113.9"]),
                "User-Agent": chance.choice(['a "b" c', "d\\e", "f\\", "\xe9"]),
                "X-Api-Key": chance.choice(["one", "two"]),
            }
            sent = server.send(
                chance.choice(TARGETS), headers, method=chance.choice(["GET", "POST"])
            )
            statuses[read_answer(sent).status] += 1
        live = cli("status", "--json").json
        log, total = tmp_path / "access.log", sum(live["requests"].values())
        wait_until(lambda: log.read_bytes().count(b"\n") == total)
    found = cli("replay", tmp_path / "rules.toml", log, "--json", *fields).json
    assert (found["lines"]["unreadable"], found["not_replayed"]) == (0, {})
    assert (found["requests"]["refused"], found["requests"]["blocked"]) == (
        statuses[429],
        statuses[403],
    )
    assert found["requests"]["exempt"] == live["requests"]["exempt"]
    refused = {name: its["refused"] + its["shadow"] for name, its in live["rules"].items()}
    assert {name: its["refused"] for name, its in found["rules"].items()} == refused
    return refused


def test_replay_of_gunicorns_log_agrees_with_its_guard(cli, tmp_path):
    rules = RULES + rule("plan", "2/year", path="/search", key="header:X-Api-Key")
    rules += rule("agent", "2/year", path="/", key="header:User-Agent")
    (tmp_path / "rules.toml").write_text(rules)
    form = re.search(r"^access_log_format = '(.+)'$", PAGE, re.MULTILINE)[1]
    options = ["--access-logfile", "access.log", "--access-logformat", form]
    fields = ["--field", "header:X-Api-Key=11"]
    refused = compare(cli, tmp_path, "gunicorn-sync", "wsgi", options, fields)
    assert all(refused[name] for name in ("login", "team", "trial", "plan", "agent"))


def test_replay_of_uvicorns_log_agrees_with_its_guard(cli, tmp_path):
    (tmp_path / "rules.toml").write_text(RULES)
    (tmp_path / "log.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    options = ["--access-log", "--log-config", "log.json", "--proxy-headers"]
    refused = compare(cli, tmp_path, "uvicorn", "asgi", options)
    assert all(refused[name] for name in ("login", "team", "search", "trial"))
