"""Blocks on one host."""

import asyncio
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network, ip_address, ip_network

import pytest
from flask import Flask

from pyguard import Blocked, ConfigError, Guard, Overload, Refused, Rule
from pyguard._state.blocks import pack, update_blocks
from pyguard._state.live_config import ConfigEntry
from pyguard.config.ranges import parse_range
from pyguard.metrics import GuardCollector
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from pyguard.testing._renewal import renew
from tests.state.test_shortages import no_room
from tests.support.clients import Connection, WSGIClient, make_scope
from tests.support.released import ReleasedWorker

BAD, GOOD, RANGE, PROXY = "203.0.113.7", "198.51.100.1", "203.0.113.0/24", "10.0.0.1"


def is_blocked(guard, address):
    gate = guard._parts.gate
    return gate.blocks(gate.proxies.request({"REMOTE_ADDR": str(address)}, False))


def blocked(guard):
    return [each["range"] for each in guard._parts.blocks.in_force()]


def addresses(count, start=0):
    return [str(ip_address("11.0.0.0") + 3 * number) for number in range(start, start + count)]


def test_blocked_client_gets_403_and_spends_nothing(serve):
    client = serve(Rule("one", rate="1/day", key="global"))
    assert client.guard.block(RANGE, duration="1h") is True
    answer = client.get(peer=BAD)
    assert (answer.status, answer.json["title"]) == (403, "Forbidden")
    assert answer.json["detail"] == "Requests from this address are blocked."
    assert {name.lower() for name, _ in answer.headers} == {
        "cache-control",
        "content-length",
        "content-type",
    }
    assert client.statuses(2, peer=GOOD) == [200, 429]
    assert client.get(peer=BAD).status == 403
    stats = client.guard.stats()
    assert stats["blocks"] == {"ranges": 1, "refused": 2}
    assert (stats["requests"]["refused"], stats["rules"]["one"]["refused"]) == (3, 1)


def test_block_comes_before_shedding(serve):
    client = serve(overload=Overload(1, sampler=lambda: (0, 0)), trusted_proxies=1)
    client.guard.block(BAD)
    assert client.get(peer=BAD, headers={"X-Request-Start": "t=1700000000.0"}).status == 403
    assert client.guard.stats()["requests"]["shed"] == 0


@pytest.mark.parametrize("exempt", [BAD, "/healthz", lambda request: request.client == BAD])
def test_exemption_wins(serve, exempt):
    client = serve(exempt=exempt)
    client.guard.block(RANGE)
    assert client.get("/healthz", peer=BAD).status == 200
    assert client.get(peer="203.0.113.8").status == 403


def test_flask_gives_it_to_the_apps_handler_and_spares_an_exempt_view(make_guard):
    app, limits = Flask(__name__), FlaskGuard(guard := make_guard())
    app.add_url_rule("/free", "free", limits.exempt(lambda: "free"))
    app.add_url_rule("/limited", "limited", limits.limit(rate="9/day")(lambda: "limited"))
    app.register_error_handler(403, lambda _: ("go away", 403))
    limits.init_app(app)
    guard.block("127.0.0.1")
    assert [app.test_client().get(it).text for it in ("/free", "/limited")] == ["free", "go away"]


def test_on_refusal_answers_it(serve):
    seen = []
    client = serve(on_refusal=lambda _, refusal: seen.append(refusal) or (404, {}, "gone"))
    client.guard.block(BAD)
    assert client.get(peer=BAD)[::2] == (404, b"gone")
    (refusal,) = seen
    assert (type(refusal), refusal.status, refusal.cause) == (Blocked, 403, "block")
    assert (refusal.name, refusal.retry_after, refusal.shed) == (None, None, False)
    assert isinstance(pickle.loads(pickle.dumps(refusal)), Refused)


@pytest.mark.parametrize("can_answer", [True, False])
def test_websocket_is_refused_at_its_handshake(make_guard, can_answer):

    (guard := make_guard()).block(BAD)
    scope = make_scope(peer=BAD) | {"type": "websocket"}
    scope["extensions"] = {"websocket.http.response": {}} if can_answer else {}

    async def connect():
        app = ASGIMiddleware(lambda *_: pytest.fail("the app ran"), guard)
        return (await Connection({"type": "websocket.connect"}).run(app, scope)).sent[0]

    sent = asyncio.run(connect())
    assert sent["status"] == 403 if can_answer else sent["code"] == 1008


def test_overlapping_blocks_each_keep_their_own_time(make_guard, clock):
    guard = make_guard()
    guard.block(RANGE, "1m")
    guard.block(BAD, "1h")
    guard.block("203.0.0.0/16", "10s")
    seen = []
    for seconds in (0, 9.999, 0.001, 50, 3540):
        clock.advance(seconds)
        seen.append(sum(is_blocked(guard, each) for each in (BAD, "203.0.113.8", "203.0.1.1")))
    assert seen == [3, 3, 2, 1, 0]
    assert guard.stats()["blocks"]["ranges"] == 0


def test_blocking_a_range_again_replaces_its_duration(make_guard, clock):
    guard = make_guard()
    guard.block(BAD)
    guard.block(f"::ffff:{BAD}", 5)
    assert blocked(guard) == [f"{BAD}/32"]
    clock.advance(5)
    assert not is_blocked(guard, BAD)


def test_unblock_lifts_only_the_block_that_it_names(make_guard):
    guard = make_guard()
    guard.block([RANGE, BAD, "203.0.0.0/16"])
    assert guard.unblock([RANGE, "203.0.0.0/16", GOOD]) is True
    assert blocked(guard) == [f"{BAD}/32"]


def test_part_of_a_range_cannot_be_unblocked(make_guard):
    guard = make_guard()
    guard.block([RANGE, GOOD])
    with pytest.raises(ConfigError, match=f"it is part of {RANGE}; unblock all of that"):
        guard.unblock([GOOD, BAD])
    assert len(blocked(guard)) == 2
    guard.unblock([BAD, RANGE])
    assert blocked(guard) == [f"{GOOD}/32"]


@pytest.mark.parametrize(
    ("given", "prefix", "expected"),
    [
        (f" {BAD}\n", 64, f"{BAD}/32"),
        (ip_address(BAD), 64, f"{BAD}/32"),
        (IPv4Network(RANGE), 64, RANGE),
        ("203.0.113.0/255.255.255.0", 64, RANGE),
        ("::ffff:203.0.113.0/120", 64, RANGE),
        ("2001:DB8::1", 64, "2001:db8::/64"),
        ("2001:db8:0:ff::1", 56, "2001:db8::/56"),
        ("2001:db8::1", 128, "2001:db8::1/128"),
        ("2001:db8::1/128", 64, "2001:db8::1/128"),
        ("fe80::1%eth0", 64, "fe80::/64"),
    ],
)
def test_each_range_has_one_spelling(make_guard, given, prefix, expected):
    guard = make_guard(ipv6_prefix=prefix)
    guard.block(given)
    assert blocked(guard) == [expected]
    guard.unblock(given)
    assert blocked(guard) == []


def test_ipv6_range_does_not_mean_the_ipv4_addresses_in_it(make_guard):
    guard = make_guard()
    guard.block(["::/8", GOOD])
    found = [is_blocked(guard, each) for each in ("::1", "1::", BAD, f"::ffff:{GOOD}")]
    assert found == [True, True, False, True]
    assert guard.unblock(BAD)


@pytest.mark.parametrize(
    ("given", "duration", "cause"),
    [
        ("203.0.113.7/24", None, f'host bits set; give "{RANGE}", or "{BAD}" alone'),
        ("203.0.113.0/33", None, "not an address"),
        ("203.0.113.0/-1", None, "not an address"),
        ("example.com", None, "not an address"),
        ("010.0.0.1/32", None, "not an address"),
        ("1.2.3.4\0/32", None, "not an address"),
        ("", None, "not an address"),
        (None, None, "not an address"),
        (7, None, "not an address"),
        ([GOOD, "nope"], None, '"nope": it is not an address'),
        ("0.0.0.0/0", None, "everyone"),
        ("::/0", None, "everyone"),
        ("::ffff:0:0/96", None, "everyone"),
        (BAD, 0, "duration 0: must be from"),
        (BAD, "1 fortnight", "unknown unit"),
    ],
)
def test_bad_block_names_its_cause_and_changes_nothing(make_guard, given, duration, cause):
    guard = make_guard()
    with pytest.raises(ConfigError, match=cause):
        guard.block(given, duration)
    assert blocked(guard) == []


def test_block_applies_to_a_proxys_clients_and_never_to_the_proxy(serve):
    client = serve(trusted_proxies=["10.0.0.0/24"])
    client.guard.block(["10.0.0.0/8", BAD])
    hops = ["", GOOD, BAD, f"{BAD}, {GOOD}", "10.1.0.1", "junk"]
    statuses = [client.get(peer=PROXY, headers={"X-Forwarded-For": it}).status for it in hops]
    assert statuses == [200, 200, 403, 200, 403, 200]


def test_health_check_through_a_second_proxy_is_not_blocked(serve):
    client = serve(trusted_proxies=["10.0.0.0/24", "127.0.0.1"])
    client.guard.block("10.0.0.0/8")
    hops = [PROXY, f"10.1.0.1, {PROXY}", f"{PROXY}, 10.1.0.1"]
    answers = [client.get(peer="127.0.0.1", headers={"X-Forwarded-For": it}) for it in hops]
    assert [answer.status for answer in answers] == [200, 403, 403]


@pytest.mark.parametrize("count", [1, 2, 3, 300])
def test_edges_of_ranges_that_are_spread_or_clustered_are_exact(make_guard, count):
    chance, guard = random.Random(count), make_guard()
    starts = [chance.getrandbits(chance.choice([60, 64, 70, 128])) & ~0xFF for _ in range(count)]
    starts[1:2] = [2**128 - 256][: count - 1]
    guard.block([ip_network((start, 121)) for start in starts])
    for start in starts:
        found = [is_blocked(guard, ip_address(start + step)) for step in (-1, 0, 127, 128)]
        assert found == [False, True, True, False]


def test_lookup_agrees_with_ipaddress_among_nested_ranges(make_guard, clock):
    chance, guard, ends = random.Random(1), make_guard(), {}
    bases = [ip_address("255.255.240.0"), ip_address("2001:db8::"), ip_address(2**128 - 4096)]
    for _ in range(300):
        address = chance.choice(bases) + chance.randrange(4096)
        network = ip_network((address, address.max_prefixlen - chance.randrange(9)), strict=False)
        ends[network] = chance.randrange(1, 5)
        guard.block(network, ends[network])
    for now in range(5):
        inside = {address for network, end in ends.items() if end > now for address in network}
        for address in [base + number for base in bases for number in range(0, 4096, 3)]:
            assert is_blocked(guard, address) == (address in inside)
        clock.advance(1)


def test_up_to_ten_thousand_are_in_force(make_guard, clock):
    guard = make_guard()
    with pytest.raises(ConfigError, match="at most 10,000 ranges"):
        guard.block(addresses(10_001))
    guard.block(addresses(9_999))
    guard.block(BAD, "1m")
    with pytest.raises(ConfigError, match=r"at most 10,000 ranges .* would make 10,001"):
        guard.block(GOOD)
    guard.block(addresses(1), "1h")
    clock.advance(60)
    guard.block(GOOD)
    assert guard.stats()["blocks"]["ranges"] == 10_000
    assert all(is_blocked(guard, each) for each in addresses(9_999))
    assert not is_blocked(guard, "11.0.0.1")


def test_fleets_ended_blocks_leave_no_list_without_room(make_guard, monkeypatch):
    """A daily list of 10,000 leaves that many ended blocks, beside 12,800 withdrawals."""
    parts, ended = make_guard()._parts, ConfigEntry(None, given=1, tree=1)
    ranges = [parse_range(f"12.0.{number >> 8}.{number % 256}/32") for number in range(22_800)]
    changes = [(each, None, pack(each, ended)) for each in ranges]
    update_blocks(parts.gate.blocklist, lambda table: table.changed(changes, 0, True))
    monkeypatch.setattr(parts.publisher, "store", "Redis")
    monkeypatch.setattr(parts.publisher, "wait_until_sent", lambda *_: True)
    assert parts.guard.block([f"{each}/32" for each in addresses(10_000)])
    assert parts.blocks.stats()["ranges"] == 10_000


def test_workers_that_block_at_once_lose_nothing(make_guard, workers):
    guard = make_guard(clock=None)

    def work(number):
        with ThreadPoolExecutor(2) as pool:
            return all(pool.map(guard.block, addresses(100, 100 * number)))

    assert workers.race(3, work) == [True] * 3
    assert len(blocked(guard)) == 300


def test_blocks_outlive_a_restart_and_a_new_size(make_guard):
    with make_guard(clock=None) as guard:
        guard.block(BAD)
    assert is_blocked(make_guard(clock=None, max_keys=50), BAD)


@pytest.mark.parametrize("clear", [Guard.reset, lambda guard: renew(guard._parts.attachment.host)])
def test_reset_lifts_live_blocks_and_keeps_those_in_the_settings(make_guard, clear):
    client = WSGIClient(make_guard(blocks=[GOOD]))
    client.guard.block(BAD)
    assert client.get(peer=BAD).status == 403
    clear(client.guard)
    assert client.guard.stats()["blocks"] == {"ranges": 1, "refused": 0}
    assert [client.get(peer=each).status for each in (BAD, GOOD)] == [200, 403]


def test_blocks_in_a_config_file_cannot_be_lifted(tmp_path, clock):
    (path := tmp_path / "guard.toml").write_text(f'name = "a"\nblocks = ["{RANGE}", "2001:db8::1"]')
    with Guard.from_file(path, clock=clock) as guard:
        assert all(is_blocked(guard, each) for each in (BAD, "2001:db8::2"))
        with pytest.raises(ConfigError, match=f"settings block {RANGE}"):
            guard.unblock(RANGE)
    with pytest.raises(ConfigError, match=r"blocks .* host bits"):
        Guard.from_file(path, blocks=f"{BAD}/24")


def test_disabled_or_closed_guard_blocks_nobody(make_guard):
    disabled, closed = make_guard(enabled=False, blocks=BAD), make_guard()
    closed.block(BAD)
    closed.close()
    for guard in disabled, closed:
        assert (guard.block(BAD), WSGIClient(guard).get(peer=BAD).status) == (False, 200)


def test_damaged_table_blocks_nobody(make_guard, logged):
    guard = make_guard()
    guard.block(BAD)
    control = guard._parts.publisher.control
    version, data = control.read_blocks()
    assert control.replace_blocks(version, data[:16] + b"\x61" + data[17:])
    assert not any(is_blocked(guard, each) for each in (BAD, GOOD))
    assert len(logged("damaged")) == 1
    assert guard.block(BAD) and is_blocked(guard, BAD)  # noqa: PT018


def test_full_state_directory_changes_nothing(make_guard):
    guard = make_guard()
    guard.block(BAD)
    with no_room(), pytest.raises(ConfigError, match="nothing has changed"):
        guard.block(GOOD)
    assert blocked(guard) == [f"{BAD}/32"]


def test_metrics_have_counts_and_no_address(make_guard):
    client = WSGIClient(make_guard(blocks=GOOD))
    client.guard.block(BAD)
    client.get(peer=BAD)
    samples = [each for family in GuardCollector(client.guard).collect() for each in family.samples]
    found = {each.name: each.value for each in samples if "block" in each.name}
    assert found == {"pyguard_blocks": 2, "pyguard_blocked_requests_total": 1}
    assert "203.0" not in repr(samples)


def test_worker_of_the_release_and_blocks_leave_each_other_alone(make_guard, state_dir):
    with ReleasedWorker() as old:
        old.run("guard = Guard('test', max_keys=1000); guard.breaker('a').force('open')")
        guard = make_guard(clock=None, blocks=GOOD, client_header="X-Ip", trusted_proxies=1)
        guard.block(addresses(2000))
        assert old.eval("guard.breaker('b').force('open')")
        assert old.eval("[guard.breaker(it).state == 'open' for it in 'ab']") == [True, True]
        old.run("from pyguard.cli import main")
        assert old.eval("main(['explain', 'GET', '/'])") == 0
    assert (len(blocked(guard)), guard.breaker("b").state) == (2001, "open")
