import logging

import flask
import pytest
import redis

from pyguard import Rule
from pyguard.middleware.flask import FlaskGuard
from tests.support import redis as servers
from tests.support.clients import PEER
from tests.support.waiting import wait_until

STRICT = '[[rules]]\nname = "daily"\nrate = "0/day"\n'


@pytest.mark.parametrize(
    ("key", "target", "headers", "words"),
    [
        ("ip", "/a/1", {}, [PEER]),
        ("header:X-Id", "/a/1", {"X-Id": "é".encode().decode("latin-1")}, ["é"]),
        ("header:X-Id", "/a/1", {}, ["", "--client", PEER]),
        ("query:q", "/a/1?q=%C3%A9+b", {}, ["é b"]),
        ("cookie:c", "/a/1", {"Cookie": "c=v"}, ["v"]),
        ("param:id", "/a/7", {}, ["007"]),
        ("param:id", "/a/Abc", {}, ["Abc"]),
        (["param:id", "global", "ip"], "/a/7", {}, ["7", PEER]),
        (lambda request: (request.path, 5), "/a/7", {}, ["/a/7", "5"]),
    ],
)
def test_reset_hashes_a_key_as_its_rule_does(cli, make_client, key, target, headers, words):
    client = make_client(Rule("r", path="/a/<id>", rate="1/day; 1/week", key=key))

    def statuses():
        other = client.get("/a/other", peer="192.0.2.99")
        return client.get(target, headers=headers).status, other.status

    assert [statuses(), statuses()] == [(200, 200), (429, 429)]
    assert cli("reset", "r", *words).out == 'Reset that key of rule "r" on this host.\n'
    assert statuses() == (200, 429)


def test_reset_of_a_rule_spares_other_rules_and_its_slots(cli, make_client):
    client = make_client(
        Rule("a", path="/a", rate="1/day", concurrency_per_key=1),
        Rule("b", path="/b", rate="1/day"),
    )
    running = client.start("/a").admitted()
    client.get("/b")
    cli("reset", "a")
    assert [client.get(path).status for path in ("/a", "/b")] == [429, 429]
    assert client.guard.stats()["refusals"]["a"]["causes"]["slot"] == 1
    running.finish()
    assert client.statuses(2, "/a") == [200, 429]


def test_reset_of_a_plan_needs_its_rate(cli, make_client):
    client = make_client(Rule("plan", rate=lambda request: "1/day"))
    client.get()
    assert "--rate" in cli("reset", "plan", PEER).failure
    cli("reset", "plan", PEER, "--rate", "1/day")
    assert client.statuses(2) == [200, 429]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["daily", "--client", "192.0.2.99"], "go with a KEY"),
        (["daily", "--rate", "1/day"], "go with a KEY"),
        (["daily", PEER, "--rate", "1/hour"], "give no --rate"),
        (["slots"], "has no rate"),
        (["sms", "", "--client", PEER], "with no KEY"),
    ],
)
def test_reset_that_would_miss_or_hit_everyone_is_refused(cli, make_client, words, expected):
    client = make_client(Rule("daily", rate="1/day"), Rule("slots", concurrency=1))
    client.guard.limiter("sms", "1/day")
    client.get()
    assert expected in cli("reset", *words).failure
    assert client.get().status == 429


@pytest.fixture(params=["url", "client", "sentinel", "cluster"])
def deployment(request):
    if request.param == "cluster":
        yield request.getfixturevalue("redis_cluster").url
    elif request.param == "sentinel":
        with servers.sentinels() as found:
            yield found.url
    else:
        with servers.RedisServer("requirepass s3cret", password="s3cret") as server:
            client = redis.Redis(*server.address, password=b"s3cret", db=2)
            yield client if request.param == "client" else server.url.replace("//", "//:s3cret@")


def test_reset_reaches_every_host_through_redis(cli, make_guard, deployment, tmp_path):
    options = {"redis": deployment, "redis_timeout": 20}
    make_guard(**options).limiter("s*", "1/day")
    other = make_guard(state_dir=tmp_path / "other", **options)
    sms, spared = other.limiter("s*", "1/day"), other.limiter("sms", "1/day")
    keys = [str(number) for number in range(20)]
    assert all(sms.allow(key) and spared.allow(key) for key in keys)
    assert "on every host" in cli("reset", "s*", "7").out
    assert [key for key in keys if sms.peek(key)] == ["7"]
    assert cli("reset", "s*").status == 0
    assert all(sms.allow(key) and not spared.allow(key) for key in keys)
    assert other.stats()["redis"]["hosts"] == 1


def test_reset_without_redis_says_so_and_prints_no_password(cli, make_guard, redis_server):
    guard = make_guard(Rule("r", rate="1/day"), redis=redis_server.url.replace("//", "//u:s3cret@"))
    assert "on this host only: Redis failed: authentication" in cli("reset", "r").failure
    for words in "reset r", "status", "status --json", "explain GET /", "rules show", "metrics":
        assert "s3cret" not in repr(cli(*words.split()))
    assert guard.stats()["redis"]["outages"] == 0


@pytest.mark.parametrize(
    ("is_cluster", "database", "extra"),
    [(False, "", ""), (False, "/2", "+select"), (True, "", "+cluster|slots +asking")],
)
def test_the_manuals_acl_is_enough(cli, make_guard, request, is_cluster, database, extra):
    found = request.getfixturevalue("redis_cluster" if is_cluster else "redis_server")
    acl = f"ACL SETUSER u on >pw ~pyguard:* +@scripting +@read +@write +time {extra}"
    for server in found.nodes if is_cluster else [found]:
        server.command(*acl.split())
    guard = make_guard(redis=found.url.replace("//", "//u:pw@") + database, redis_timeout=20)
    sms = guard.limiter("sms", "1/day", on_outage="deny")
    for key in ["a"], []:
        assert [sms.allow("a"), sms.allow("a")] == [True, False]
        assert cli("reset", "sms", *key).status == 0
    assert sms.allow("a")


def test_login_from_code_needs_a_url(cli, make_guard, redis_server):
    login = redis.UsernamePasswordCredentialProvider("u", "p")
    make_guard(
        Rule("r", rate="1/s"), redis=redis.Redis(*redis_server.address, credential_provider=login)
    )
    assert "give --redis URL" in cli("reset", "r").failure
    assert cli("reset", "r", "--redis", redis_server.url).status == 0


def test_breaker_is_forced_and_its_worker_hears(cli, make_guard):
    heard = []
    engine = make_guard().breaker("engine", on_change=lambda _, old, new: heard.append(new))
    said = cli("breaker", "open", "engine", "--for", "10m").out
    assert said == 'Breaker "engine" is held open for 10 min on this host.\n'
    assert cli("status").row("engine")[4:7] == ["open", "forced,", "ends"]
    assert engine.state == "open"
    cli("breaker", "close", "engine")
    assert cli("status").row("engine")[4:] == ["closed", "forced,", "until", "released"]
    cli("breaker", "auto", "engine")
    assert (engine.state, heard) == ("closed", ["open", "closed"])
    assert cli("status", "--json").json["breakers"]["engine"]["why"] is None


def test_rules_are_pushed_shown_and_cleared_and_logged_once(cli, make_client, tmp_path, caplog):
    rules = [Rule("daily", rate="9/day", when=lambda request: True), Rule("all", concurrency=5)]
    clients = [make_client(*rules) for _ in range(3)]
    (path := tmp_path / "rules.toml").write_text('redis = "redis://:s3cret@cache"\n' + STRICT)
    with caplog.at_level(logging.INFO):
        pushed = cli("rules", "push", path).out
        assert pushed.endswith("cannot change while running: redis.\n")
        assert [client.get().status for client in clients] == [429] * 3
        shown = cli("rules", "show")
        assert shown.row("daily") == ["daily", "published", "when=(code)", 'rate="0/day"']
        assert shown.row("all")[1] == "code"
        cli("rules", "clear")
        assert [client.get().status for client in clients] == [200] * 3
    assert caplog.messages == [
        'guard "test": published rules apply',
        'guard "test": the rules in the code apply',
    ]


@pytest.mark.parametrize("command", ["check", "rules push"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (STRICT.replace("day", "dya").encode(), "unknown unit"),
        (STRICT.encode() + b"#" * 1_000_000, "at most 1,000,000 bytes"),
        ("".join(STRICT.replace("daily", f"r{n}") for n in range(1001)).encode(), "1,000 rules"),
        (b"\xff\xfe", "not UTF-8"),
        (b'redis = "redis://:s3cret@cache', "not TOML"),
    ],
    ids=["rate", "size", "count", "encoding", "syntax"],
)
def test_bad_file_is_refused(cli, make_guard, tmp_path, command, content, expected):
    guard = make_guard()
    (path := tmp_path / "rules.toml").write_bytes(content)
    failure = cli(*command.split(), path).failure
    assert expected in failure
    assert "s3cret" not in failure
    assert guard.rules == ()


def test_change_that_zookeeper_has_not_stored_fails(cli, make_guard, zookeeper_proxy):
    zookeeper_proxy.cut()
    guard = make_guard(zookeeper=f"127.0.0.1:{zookeeper_proxy.port}")
    engine = guard.breaker("engine")
    wait_until(lambda: guard.stats() and guard._parts.publisher.control.unavailable)
    assert "this host only: ZooKeeper has not" in cli("breaker", "open", "engine").failure
    assert engine.state == "open"
    assert cli("status").row("ZooKeeper")[1] == "DOWN,"


def test_check_reaches_the_servers_and_leaves_nothing(
    cli, tmp_path, state_dir, redis_server, shared_zookeeper
):
    servers = f'redis = "{redis_server.url}"\nzookeeper = "{shared_zookeeper.hosts}"\n'
    (path := tmp_path / "pyguard.toml").write_text(f'name = "checked"\n{servers}{STRICT}')
    assert cli("check", path, "--connect", "--json").json == {
        "name": "checked",
        "rules": ["daily"],
        "breakers": [],
        "semaphores": [],
        "reached": ["Redis", "ZooKeeper"],
    }
    assert (state_dir.exists(), redis_server.client.keys()) == (False, [])
    redis_server.stop()
    assert "is valid" in cli("check", path).out
    assert "Redis failed" in cli("check", path, "--connect").failure


def test_limit_of_a_view_is_reset_replaced_and_counted(cli, make_guard, tmp_path):
    app, guard = flask.Flask("app"), make_guard()
    extension = FlaskGuard(guard)
    limit = extension.limit("1/day", name="daily", key="header:X-Id", concurrency=3)
    app.add_url_rule("/", "limited", limit(lambda: "ok"))
    app.add_url_rule("/free", "free", extension.exempt(lambda: "ok"))
    extension.init_app(app)

    def statuses(*paths):
        return [app.test_client().get(path, headers={"X-Id": "a"}).status_code for path in paths]

    assert statuses("/", "/", "/free") == [200, 429, 200]
    stats = cli("status", "--json").json
    assert stats == guard.stats()
    assert [stats["requests"][each] for each in ("served", "refused_by_view", "exempt")] == [
        2,
        1,
        1,
    ]
    assert cli("reset", "daily", "a").status == 0
    assert statuses("/") == [200]
    (path := tmp_path / "rules.toml").write_text(STRICT)
    cli("rules", "push", path)
    assert cli("rules", "show").row("daily") == [
        *("daily", "published", 'rate="0/day"', 'key=["header:X-Id"]', "concurrency=3")
    ]
    assert cli("explain", "GET", "/other", "--json").json["rules"] == []
