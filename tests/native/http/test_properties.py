"""Whatever a client sends."""

import ipaddress
import re

from hypothesis import assume, given
from hypothesis import strategies as st

from pyguard import Guard, Rule
from pyguard.testing import FakeClock
from tests.support.clients import (
    ASGIClient,
    WSGIClient,
)

KEYS = ["ip", "header:K", "query:k", "cookie:k", "param:k"]
NAMES = ["K", "Cookie", "X-Forwarded-For", "Origin", "Access-Control-Request-Method"]


def pieced(*pieces):
    byte = st.characters(max_codepoint=255)
    return st.lists(st.sampled_from(pieces) | byte, max_size=12).map("".join)


addresses = st.ip_addresses().map(str) | pieced("1.2.3.4", "::", "ffff", "10", *"0.:[]%, ")
values = pieced("k=", "%ff", "%00", "\\073", "1.0", *'/.?&;="%+0,') | addresses
requests = st.fixed_dictionaries(
    {
        "target": values.map("/{}".format),
        "method": st.sampled_from(["GET", "HEAD", "OPTIONS", "post", "M-SEARCH"]),
        # WSGI servers join repeated lines, so an app there sees another value than under ASGI.
        "headers": st.dictionaries(st.sampled_from(NAMES), values),
        "peer": st.none() | st.just("10.0.0.1") | addresses,
    }
)


def fresh(*rules, **options):
    return Guard("test", rules, clock=FakeClock(), max_keys=100, **options)


@given(st.lists(requests, min_size=1, max_size=4))
def test_any_request_gets_a_decision_and_the_same_one_under_both_protocols(requests):
    rules = [Rule(key, path=["/<k>", "/<k>/*"], rate="2/day", key=key) for key in KEYS]
    found = []
    for kind in (WSGIClient, ASGIClient):
        with fresh(*rules, trusted_proxies=["10.0.0.0/8"], exempt=["/0/*", "::/8"]) as guard:
            client = kind(guard)
            answers = [client.get(**request) for request in requests * 3]
            client.close()
        found.append([(answer.status, answer.headers.get("RateLimit")) for answer in answers])
    assert found[0] == found[1]
    assert {status for status, _ in found[0]} <= {200, 429}


def client_of(peer):
    seen = []
    with fresh(exempt=[lambda request: seen.append(request.client)]) as guard:
        WSGIClient(guard).get(peer=peer)
    return seen[0] and ipaddress.ip_address(seen[0])


def by_value(address):
    return getattr(address, "ipv4_mapped", None) or address


@given(st.ip_addresses())
def test_every_spelling_of_an_address_is_read(address):
    assume(str(address) != "0.0.0.0")  # the peer of a Unix socket, to uWSGI
    spellings = [str(address), address.exploded.upper()]
    spellings += [f"{address}:80", f"::ffff:{address}"] if address.version == 4 else []
    spellings += [f"[{address}]:80", f"{address}%eth0"] if address.version == 6 else []
    assert {client_of(text) for text in spellings} == {by_value(address)}


@given(st.lists(st.sampled_from([1, 9, 10, 99, 100, 105, 255]), min_size=4, max_size=4))
def test_address_is_written_as_it_was_given(parts):
    address = ipaddress.ip_address(bytes(parts))
    assert client_of(str(address)) == address  # which would not take a leading zero


PARTS = ["0", "1", "00", "01", "10", "255", "256", "1000", "", "a", "1\0"]


@given(
    st.lists(st.sampled_from(PARTS), max_size=5).map(".".join)
    | st.lists(st.sampled_from(PARTS), min_size=4, max_size=4).map(".".join)
    | st.lists(st.sampled_from(["0", "fF", "", "00000", "g", "1.2.3.4"]), max_size=9).map(":".join)
    | st.text().filter(lambda text: not set(text) & set(":%"))
)
def test_only_what_ipaddress_accepts_is_an_address(text):
    assume(text != "0.0.0.0")
    has_port = re.fullmatch(r"[0-9.]+:[0-9]+", text)
    try:
        expected = by_value(ipaddress.ip_address(text.partition(":")[0] if has_port else text))
    except ValueError:
        expected = None
    assert client_of(text) == expected


@given(st.ip_addresses(), st.integers(0, 128), st.integers(0, 127))
def test_ranges_agree_with_ipaddress(base, bits, flipped):
    network = ipaddress.ip_network((base, bits % (base.max_prefixlen + 1)), strict=False)
    address = type(base)(int(base) ^ 1 << flipped % base.max_prefixlen)
    with fresh(Rule("none", rate="0/day"), exempt=[str(network)]) as guard:
        assert (WSGIClient(guard).get(peer=str(address)).status == 200) == (address in network)
