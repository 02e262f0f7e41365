"""Who a request is from."""

import pytest

from pyguard import Rule

A, B, PROXY = "198.51.100.1", "198.51.100.2", "10.0.0.1"
ONE = Rule("one", rate="1/minute")


def forwarded(*lines):
    return [("X-Forwarded-For", line) for line in lines]


def test_clients_behind_a_trusted_proxy_have_their_own_buckets(serve):
    client = serve(Rule("two", rate="2/minute"), trusted_proxies=["10.0.0.0/8"])
    statuses = [client.get(peer=PROXY, headers=forwarded(who)).status for who in (A, A, B, A)]
    assert statuses == [200, 200, 200, 429]


@pytest.mark.parametrize("trusted", [None, ["10.0.0.0/8"], ["unix"]])
@pytest.mark.parametrize("header", ["X-Forwarded-For", "X-Real-IP", "Forwarded"])
def test_direct_client_cannot_forge_its_address(serve, caplog, trusted, header):
    client = serve(ONE, trusted_proxies=trusted)
    assert [client.get(headers={header: who}).status for who in (A, B)] == [200, 429]
    assert not caplog.records


@pytest.mark.parametrize("peer", [PROXY, "127.0.0.1", "::1", "fd00::1", "", None])
def test_proxy_that_is_not_trusted_is_warned_of_once(serve, caplog, peer):
    client = serve(ONE)
    client.get(peer=peer)
    assert not caplog.records
    assert [client.get(peer=peer, headers=forwarded(who)).status for who in (A, B)] == [429, 429]
    assert ["trusted_proxies" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("trusted", "peer", "lines", "expected"),
    [
        (["10.0.0.0/8"], PROXY, [], PROXY),
        (["10.0.0.0/8"], PROXY, [""], PROXY),
        (["10.0.0.0/8"], PROXY, [f"{B}, {A}"], A),
        (["10.0.0.0/8"], PROXY, [B, A], A),
        (["10.0.0.0/8"], PROXY, [f"{B},{A}", "10.9.9.9"], A),
        (["10.0.0.0/8"], PROXY, [f"10.1.1.1, {A}, , 10.2.2.2,"], A),
        (["10.0.0.0/8"], PROXY, ["10.1.1.1, 10.2.2.2"], "10.1.1.1"),
        (["10.0.0.0/8"], PROXY, [f"junk, {A}:4711"], A),
        (["10.0.0.0/8"], PROXY, ["[2001:DB8::1]:443"], "2001:db8::1"),
        (["10.0.0.0/8"], PROXY, [f"{B}, unknown"], None),
        (["10.0.0.0/8"], f"::ffff:{PROXY}", [A], A),
        (["fd00::/8"], "fd00::1%eth0", [A], A),
        (["0.0.0.0/0"], "2001:db8::1", [A], "2001:db8::1"),
        (["10.0.0.0/8"], "", [A], None),
        (["unix"], "", [A], A),
        (["unix"], None, [A], A),
        (["unix"], "b''", [f"{B}, {A}"], A),
        (["unix"], PROXY, [A], PROXY),
        (0, PROXY, [A], PROXY),
        (1, PROXY, [f"{B}, {A}"], A),
        (1, "", [A], A),
        (2, PROXY, [f"192.0.2.9, {B}", A], B),
        (2, PROXY, [A], PROXY),
    ],
)
def test_client_is_the_first_untrusted_hop_from_the_right(serve, trusted, peer, lines, expected):
    seen = []
    rule = Rule("spy", rate="1/minute", when=lambda request: seen.append(request.client))
    serve(rule, trusted_proxies=trusted).get(peer=peer, headers=forwarded(*lines))
    assert seen == [expected]


@pytest.mark.parametrize(
    ("prefix", "first", "second", "same"),
    [
        (64, "2001:db8:1:1::1", "2001:db8:1:1::2", True),
        (64, "2001:db8:1:1::1", "2001:db8:1:2::1", False),
        (56, "2001:db8:1:1::1", "2001:db8:1:ff::1", True),
        (128, "2001:db8::1", "2001:0DB8:0:0:0:0:0:0001", True),
        (128, "2001:db8::1", "2001:db8::2", False),
        (64, A, f"::ffff:{A}", True),
        (64, f"::ffff:{A}", f"::ffff:{B}", False),
        (1, A, B, False),
        (64, "", None, True),
        (64, "junk", "other junk", True),
    ],
)
def test_addresses_compare_by_value_and_ipv6_by_prefix(serve, prefix, first, second, same):
    client = serve(ONE, ipv6_prefix=prefix)
    assert [client.get(peer=who).status for who in (first, second)] == [200, 429 if same else 200]


@pytest.mark.parametrize(("trusted", "peer"), [(["10.0.0.0/8"], PROXY), (["unix"], ""), (1, PROXY)])
@pytest.mark.parametrize(("paths", "pause"), [(["/"] * 20, 0.1), (list("abcde"), 600)])
def test_proxy_that_names_no_client_is_warned_of_once(
    serve, clock, caplog, trusted, peer, paths, pause
):
    client = serve(ONE, trusted_proxies=trusted)
    for path in paths * 2:
        client.get(f"/{path}", peer=peer)
        clock.advance(pause)
    assert ["no X-Forwarded-For" in message for message in caplog.messages] == [True]


def test_health_checks_from_a_trusted_address_are_not_warned_of(serve, clock, caplog):
    client = serve(ONE, trusted_proxies=["10.0.0.0/8"])
    for path in ["/live", "/ready", "/metrics"] * 30:  # while the service is idle
        client.get(path, peer=PROXY)
        clock.advance(1)
    for number in range(50):  # and amid traffic
        client.get(f"/{number}", peer=PROXY)
        client.get(peer=PROXY, headers=forwarded(A))
    assert not caplog.records
