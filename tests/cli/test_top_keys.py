"""The command shows who is refused, and takes a key as it has shown it."""

import shlex
from uuid import uuid4

import pytest
from flask import Flask

from pyguard import Overload, Rule
from pyguard._rules import top_keys
from pyguard.metrics import GuardCollector
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import PEER

SECRET = "sk-live-51Hx"
SENT = {"headers": {"X-Key": SECRET}}
API = Rule("api", rate="2/day", key="header:X-Key")
FLEETS = [pytest.param(its, marks=pytest.mark.servers) for its in ("redis", "zookeeper")]


@pytest.fixture
def fleet(request):
    """The guard's options for the fleet that the test's parameter names."""
    if request.param == "redis":
        return {"redis": request.getfixturevalue("redis_server").url, "redis_timeout": 20}
    if request.param == "zookeeper":
        return {"zookeeper": f"{request.getfixturevalue('shared_zookeeper').hosts}/{uuid4().hex}"}
    return {}


def most_refused(cli):
    return cli("status", "--json").json["top"]["rules"]["api"]["refused"][0]["key"]


def test_status_and_top_name_the_most_refused_and_the_heaviest(cli, make_client):
    client = make_client(Rule("api", rate="2/day"), Rule("trial", rate="1/day", shadow=True))
    client.statuses(5)
    for command in ["status"], ["top", "-n", "1", "-i", "0.05"]:
        lines = [line.split() for line in cli(*command).out.splitlines()]
        assert ["api", PEER, "3", PEER, "5"] in lines
        assert ["trial", "(shadow)", PEER, "1", PEER, "5"] in lines


def test_keys_are_text_in_a_terminal_and_in_no_metric(cli, make_client):
    client = make_client(Rule("api", rate="0/day", key="query:k", show_keys=True))
    client.get("/?k=%1B[2J[red]%07%C2%9B%E2%80%AE%0A%FFwho")
    out = cli("status").out
    assert r"\x1b[2J[red]\x07\x9b\u202e\n" + "\ufffdwho" in out
    assert all(line.isprintable() for line in (out + cli("status", "--json").out).split("\n"))
    assert "who" not in cli("metrics").out.replace("whose", "")


@pytest.mark.parametrize("fleet", ["host", *FLEETS], indirect=True)
def test_explain_and_reset_take_a_fingerprint(cli, make_client, fleet):
    client = make_client(API, **fleet)
    assert client.statuses(3, **SENT) == [200, 200, 429]
    assert client.statuses(2, headers={"X-Key": "other"}) == [200, 200]
    fingerprint = most_refused(cli)
    [found] = cli("explain", "api", fingerprint, "--json").json["rules"]
    assert (found["key"], found["verdict"]) == ([fingerprint], "rate")
    assert cli("reset", "api", fingerprint.upper()).status == 0
    assert cli("explain", "api", fingerprint).row("api")[2:5] == ["2", "of", "2"]
    assert client.get(**SENT).status == 200
    assert client.get(headers={"X-Key": "other"}).status == 429


@pytest.mark.parametrize("fleet", FLEETS, indirect=True)
def test_hosts_of_a_fleet_agree_on_a_fingerprint(make_client, fleet, tmp_path):
    listed = []
    for host in "ab":
        overload = Overload(1, key=lambda request: request.headers["X-Key"])
        client = make_client(API, overload=overload, state_dir=tmp_path / host, **fleet)
        client.get(**SENT)
        client.get(headers={"X-Key": "other"})
        client.get(**SENT)
        top = client.guard.stats()["top"]
        listed.append([top["rules"]["api"]["heaviest"], top["overload"]["heaviest"]])
    assert listed[0] == listed[1]
    assert [len({row["key"] for row in rows}) for rows in listed[0]] == [2, 2]


@pytest.mark.parametrize("fleet", FLEETS[1:], indirect=True)
def test_host_with_its_own_buckets_says_when_it_lacks_a_fingerprint(cli, make_client, fleet):
    make_client(API, **fleet).get()
    assert "on a host that does" in cli("reset", "api", "fp:0123456789abcdef").failure


def test_ipv6_client_is_taken_as_it_is_listed(cli, make_client):
    client = make_client(Rule("api", rate="1/day"))
    assert client.statuses(2, peer="2001:db8::7") == [200, 429]
    assert cli("reset", "api", most_refused(cli)).status == 0
    assert client.get(peer="2001:db8::7").status == 200
    assert "address is like" in cli("reset", "api", "2001:db8::/32").failure


def test_explain_takes_the_key_itself_and_does_not_print_it(cli, make_client):
    make_client(API).get(**SENT)
    explained = cli("explain", "api", SECRET)
    assert explained.row("api")[1:5] == ["***", "1", "of", "2"]
    assert 'did you mean "api"' in cli("explain", "apy", SECRET).failure


@pytest.mark.parametrize("fleet", ["host", *FLEETS], indirect=True)
def test_address_of_a_client_that_lacks_its_key_is_taken_as_it_is_listed(cli, make_client, fleet):
    client = make_client(API, **fleet)
    assert client.statuses(3) == [200, 200, 429]
    assert most_refused(cli) == PEER
    assert cli("explain", "api", PEER, "--json").json["rules"][0]["verdict"] == "rate"
    assert cli("reset", "api", PEER).status == 0
    assert client.get().status == 200


@pytest.mark.parametrize(
    ("key", "sent", "split"),
    [
        ("header:X-Key", {"peer": "2001:db8::7"}, False),
        ("header:X-Key", {"headers": {"X-Key": "k" * 60}}, False),
        ("ip", {"peer": None}, False),
        (["ip", "header:X-Key"], {}, False),
        (["query:k", "header:X-Key"], {"target": "/?k=a+b"}, True),
        (lambda _: b"bytes", {}, False),
        (lambda request: request.path, {"target": "/page"}, False),
    ],
)
def test_any_row_is_taken_as_it_is_listed(cli, make_client, key, sent, split):
    client = make_client(Rule("api", rate="1/day", key=key, show_keys=True))
    assert client.statuses(2, **sent) == [200, 429]
    words = shlex.split(most_refused(cli)) if split else [most_refused(cli)]
    assert cli("explain", "api", *words, "--json").json["rules"][0]["verdict"] == "rate"
    assert cli("reset", "api", *words).status == 0
    assert client.get(**sent).status == 200


def test_listed_value_comes_before_an_address_that_reads_the_same(cli, make_client):
    client, sent = make_client(API), {"headers": {"X-Key": PEER}}
    assert client.statuses(3) == client.statuses(3, **sent) == [200, 200, 429]
    assert cli("reset", "api", PEER).status == 0
    assert (client.get(**sent).status, client.get().status) == (200, 429)


def test_fingerprint_from_another_list_is_refused(cli, make_client):
    overload = Overload(1, key="header:X-Key")
    client = make_client(API, Rule("other", rate="9/day", key="header:X-Key"), overload=overload)
    client.statuses(3, **SENT)
    assert 'listed under rule "api"' in cli("reset", "other", most_refused(cli)).failure
    [row] = client.guard.stats()["top"]["overload"]["heaviest"]
    assert "has no buckets" in cli("reset", "api", row["key"]).failure


def test_limiters_key_may_look_like_a_fingerprint(cli, make_guard):
    sms, key = make_guard().limiter("sms", "1/day"), "fp:0123456789abcdef"
    assert sms.allow(key)
    assert cli("reset", "sms", key).status == 0
    assert sms.allow(key)


@pytest.mark.parametrize("is_view", [False, True])
def test_worker_without_the_rule_shows_keys_only_while_the_rule_does(make_guard, is_view):
    """Any process of the host may be the one that writes its report to the fleet."""
    settings = {"rate": "1/day", "key": "header:X-Key", "name": "api", "show_keys": True}
    guard, app = make_guard(*[] if is_view else [Rule(**settings)]), Flask(__name__)
    limits = FlaskGuard(guard, app)
    app.get("/")(limits.limit(**settings)(lambda: "") if is_view else lambda: "")
    app.test_client().get("/", **SENT)
    other = make_guard()
    assert SECRET in str(other.stats()["top"])
    guard.publish('[[rules]]\nname = "api"\nshow_keys = false')
    [row] = other.stats()["top"]["rules"]["api"]["heaviest"]
    assert row["key"].startswith("fp:")


def test_keys_are_read_only_for_what_shows_them(cli, make_client, monkeypatch):
    client, reads = make_client(API), []
    monkeypatch.setattr(top_keys, "read_top_keys", lambda *given: reads.append(given) or {})
    assert list(GuardCollector(client.guard).collect())
    for words in ["metrics"], ["explain", "GET", "/"]:
        assert cli(*words).status == 0
    assert not reads
    assert cli("status").status == 0
    assert len(reads) == 1
