"""The client's address from a CDN's header."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard import ConfigError, Guard, Rule
from pyguard._rules.proxies import ProxyWatch
from tests.support.clients import make_environ, make_scope

HEADER = "CF-Connecting-IP"
A, B, EDGE, PROXY, RANGES = "198.51.100.1", "198.51.100.2", "192.0.2.9", "10.0.0.1", ["10.0.0.0/8"]


@pytest.fixture
def client_of(make_guard):
    def client_of(raw, trusted=RANGES, receive=None):
        gate = make_guard(trusted_proxies=trusted, client_header=HEADER)._parts.gate
        request = gate.proxies.request(raw, "type" in raw)
        request._receive = receive
        return request.client

    return client_of


@pytest.mark.parametrize("make", [make_environ, make_scope])
@pytest.mark.parametrize("client", [A, "2001:db8:1:2:3:4:5:6", "2001:db8::a:b:c:d"])
@pytest.mark.parametrize("port", [4653, 46532])
def test_cloudfronts_header_always_ends_with_a_port(make_guard, make, client, port):
    name = "CloudFront-Viewer-Address"
    gate = make_guard(trusted_proxies=RANGES, client_header=name)._parts.gate
    raw = make(peer=PROXY, headers={name: f"{client}:{port}"})
    assert gate.proxies.request(raw, "type" in raw).client == client


def test_clients_behind_the_cdn_have_their_own_buckets_and_blocks(serve):
    client = serve(Rule("one", rate="1/day"), trusted_proxies=RANGES, client_header=HEADER)
    client.guard.block(EDGE)
    statuses = [client.get(peer=PROXY, headers={HEADER: who}).status for who in (A, B, A, EDGE)]
    assert statuses == [200, 200, 429, 403]


@pytest.mark.parametrize("make", [make_environ, make_scope])
@pytest.mark.parametrize(
    ("trusted", "peer", "lines", "expected"),
    [
        (RANGES, PROXY, [A], A),
        (RANGES, PROXY, [f" {A}:4711 "], A),
        (RANGES, PROXY, [f"::ffff:{A}"], A),
        (RANGES, PROXY, ["2001:DB8::1"], "2001:db8::1"),
        (RANGES, EDGE, [A], EDGE),
        (RANGES, PROXY, [], PROXY),
        (RANGES, PROXY, [""], PROXY),
        (RANGES, PROXY, ["unknown"], PROXY),
        (RANGES, PROXY, [f"{A}:junk"], PROXY),
        (RANGES, PROXY, ["\xff\0" * 5000], PROXY),
        (RANGES, PROXY, [f"{A}, {B}"], PROXY),
        (RANGES, PROXY, [A, B], PROXY),
        (RANGES, PROXY, ["fe80::1%eth0", B], PROXY),
        (RANGES, None, [A], None),
        (["unix"], None, [A], A),
        (["unix"], None, ["junk"], None),
        (["unix"], PROXY, [A], PROXY),
        (2, EDGE, [A], A),
        (2, EDGE, [], EDGE),
    ],
)
def test_header_counts_only_from_a_trusted_peer(client_of, make, trusted, peer, lines, expected):
    headers = [("X-Forwarded-For", "203.0.113.50, 203.0.113.51"), *((HEADER, it) for it in lines)]
    assert client_of(make(peer=peer, headers=headers), trusted) == expected


@pytest.mark.parametrize(("peer", "expected"), [(PROXY, A), (B, EDGE)])
def test_peer_that_proxy_fix_replaced_decides(client_of, peer, expected):
    environ = make_environ(peer=peer, headers={"X-Forwarded-For": EDGE, HEADER: A})
    assert ProxyFix(lambda raw, _: client_of(raw))(environ, None) == expected


class Cycle:
    """What owns uvicorn's ``receive``."""

    def __init__(self, peer):
        self.transport = SimpleNamespace(get_extra_info=lambda _: (peer, 50000))

    async def receive(self): ...


@pytest.mark.parametrize(
    ("allowed", "peer", "is_wrapped", "expected"),
    [
        (PROXY, PROXY, False, A),
        (B, B, False, EDGE),
        (PROXY, PROXY, True, EDGE),
        ("*", PROXY, False, A),
        ("*", B, False, B),
    ],
)
def test_peer_that_uvicorn_replaced_decides(
    client_of, monkeypatch, allowed, peer, is_wrapped, expected
):
    async def app(scope, receive, send):
        return client_of(scope, receive=None if is_wrapped else receive)

    monkeypatch.setattr(ProxyWatch, "server_takes_first_hop", lambda _: allowed == "*")
    scope = make_scope(peer=peer, headers={"X-Forwarded-For": EDGE, HEADER: A})
    layer = ProxyHeadersMiddleware(app, allowed)
    assert asyncio.run(layer(scope, Cycle(peer).receive, None)) == expected


def test_proxy_that_sends_no_such_header_is_warned_of_once(serve, caplog):
    client = serve(Rule("all", rate="999/day"), trusted_proxies=RANGES, client_header=HEADER)
    client.statuses(30, peer=PROXY, headers={HEADER: A})
    assert not caplog.messages
    client.statuses(50, peer=PROXY, headers={"X-Forwarded-For": A})
    assert [f"no address in {HEADER}" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("header", "trusted", "cause"),
    [
        (HEADER, None, "set trusted_proxies"),
        (HEADER, [], "set trusted_proxies"),
        (HEADER, 0, "set trusted_proxies"),
        (f"{HEADER}:", 1, "name of a header"),
        ("", 1, "name of a header"),
        (True, 1, "name of a header"),
        ("x-forwarded-for", 1, "leave client_header out"),
        ("HTTP_CF_CONNECTING_IP", 1, '"cf-connecting-ip"'),
    ],
)
def test_bad_setting_names_its_cause(make_guard, header, trusted, cause):
    with pytest.raises(ConfigError, match=f"client_header .*{cause}"):
        make_guard(client_header=header, trusted_proxies=trusted)


def test_setting_comes_from_toml_and_survives_pickling(tmp_path):
    text = f'name = "a"\nmax_keys = 10\ntrusted_proxies = 1\nclient-header = "{HEADER}"'
    (path := tmp_path / "guard.toml").write_text(text)
    with Guard.from_file(path) as guard:
        data = pickle.dumps(guard)
    with pickle.loads(data) as loaded:
        assert loaded._parts.gate.proxies.request(make_environ(headers={HEADER: A}), 0).client == A
