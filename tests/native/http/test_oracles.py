"""What the gate reads in a request, beside what frameworks, libraries and slow models read."""

import ipaddress
import itertools
import re
import time
from fractions import Fraction
from urllib.parse import quote

import pytest
from django.http.cookie import parse_cookie as django_cookies
from hypothesis import assume, example, given
from hypothesis import strategies as st
from starlette.requests import Request as StarletteRequest
from starlette.routing import Match, Route
from werkzeug.exceptions import NotFound
from werkzeug.routing import Map, RequestRedirect
from werkzeug.routing import Rule as FlaskRoute
from werkzeug.wrappers import Request as FlaskRequest

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.testing import FakeClock
from tests.support.clients import Connection, call_wsgi, make_environ, make_scope

pytestmark = pytest.mark.parametrize("protocol", ["wsgi", "asgi"])


def wsgi_view(environ, start_response):
    start_response("200 OK", [])
    return []


async def asgi_view(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


def fresh(*rules, **options):
    return Guard("test", rules, clock=FakeClock(), max_keys=100, **options)


def ask(protocol, guard, target="/", **request):
    if protocol == "wsgi":
        return call_wsgi(WSGIMiddleware(wsgi_view, guard), make_environ(target, **request))
    exchange = Connection().run(ASGIMiddleware(asgi_view, guard), make_scope(target, **request))
    with pytest.raises(StopIteration) as done:  # nothing here waits, so it needs no event loop
        exchange.send(None)
    return done.value.value.response


def soup(*pieces, most=10):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


patterns = st.builds(
    lambda parts, end: "".join(f"/{part}".format(n) for n, part in enumerate(parts)) + end or "/",
    st.lists(st.sampled_from(["a", "b", "é", "<p{}>", "<p{}>"]), max_size=3),
    st.sampled_from(["", "/", "/*"]),
)
paths = st.lists(
    st.sampled_from(["a", "a", "b", "é", "A", "", ".", "..", "...", "a\n", "\n", "\0", "😀"])
    | st.sampled_from(["a.b", ".b", "a.b\n", "a.b.b", "a.", "a.js"]),
    max_size=5,
).map(lambda segments: "/" + "/".join(segments))


def as_regex(pattern):
    return re.sub("<p.>", "[^/]+", pattern).replace("/*", "(/.*)?")


def readings(path):
    """As it is, with its dots resolved, and without a final newline; and each without a format."""
    segments, resolved = re.findall("/[^/]+", path), []
    for segment in segments:
        resolved = resolved[:-1] if segment == "/.." else resolved + [segment] * (segment != "/.")
    found = [*map("".join, [segments, resolved, re.findall("/[^/]+", path.removesuffix("\n"))])]
    return found + [re.sub(r"/?\.(?!js\Z)[a-z][a-z0-9]*\Z", "", each) for each in found]


def fits(pattern, path):
    regex = as_regex(pattern.rstrip("/"))
    return any(re.fullmatch(regex, reading, re.DOTALL) for reading in readings(path))


@given(st.lists(st.lists(patterns, min_size=1, max_size=2), max_size=6), st.lists(paths))
def test_rules_applied_are_those_that_fit_once_each_and_in_order(protocol, groups, paths):
    rules = [Rule(f"r{n}", path=group, rate="999/day") for n, group in enumerate(groups)]
    with fresh(*rules) as guard:
        for path in paths:
            policy = ask(protocol, guard, quote(path)).headers.get("RateLimit-Policy", "")
            expected = [rule.name for rule in rules if any(fits(each, path) for each in rule.path)]
            assert re.findall(r'"(\w+)"', policy) == expected, path


@given(st.lists(patterns, max_size=4), st.lists(paths))
def test_exemption_fits_only_a_path_with_one_reading(protocol, exempt, paths):
    with fresh(Rule("none", rate=0), exempt=exempt) as guard:
        for path in paths:
            is_plain = not re.search(r"//|/\.\.?(/|\Z)", path)
            is_fit = any(re.fullmatch(as_regex(each), path, re.DOTALL) for each in exempt)
            is_exempt = ask(protocol, guard, quote(path)).status == 200
            if re.search(r"/[.\n][^/]*/?\Z", path):  # no placeholder stands for such an end
                assert is_exempt <= (is_plain and is_fit), path
            else:
                assert is_exempt == (is_plain and is_fit), path


def is_routed(pattern, path):
    pattern = pattern.replace("*", "<path:rest>")
    route = Route(re.sub(r"<(\w+)>", r"{\1}", pattern.replace("<path:rest>", "{rest:path}")), id)
    if route.matches(make_scope(quote(path)))[0] is not Match.NONE:
        return True
    flask = Map([FlaskRoute(pattern, endpoint="view", strict_slashes=False)])
    try:
        return bool(flask.bind_to_environ(make_environ(quote(path))).match())
    except (NotFound, RequestRedirect):
        return False


@given(patterns, st.lists(paths, max_size=10))
def test_no_path_that_a_router_takes_to_the_view_dodges_the_rule(protocol, pattern, paths):
    with fresh(Rule("none", path=pattern, rate=0)) as guard:
        for path in paths:
            assert ask(protocol, guard, quote(path)).status == 429 or not is_routed(pattern, path)


def assert_charged(protocol, key, request, values, plainly):
    """The request spends the one token of each of these values, and not of another."""
    for value in values - {None, ""}:
        with fresh(Rule("one", path="/<k>/*", rate="1/day", key=key)) as guard:
            assert ask(protocol, guard, **request).status == 200
            assert ask(protocol, guard, **plainly(value)).status == 429, value
            assert ask(protocol, guard, **plainly(f"z{value}")).status == 200, value


@given(soup("k=", "&k=", "%6b=", "%C3%A9", "%26", "%2B", "%25", "%4", "%00", *"&=;+%kab1"))
def test_query_key_is_what_the_frameworks_read(protocol, query):
    flask = FlaskRequest(make_environ(f"/a?{query}")).args.get("k")
    starlette = StarletteRequest(make_scope(f"/a?{query}")).query_params.get("k")
    values = {
        value for value in (flask, starlette) if not re.search("\ufffd|%[89A-F]", value or "")
    }
    request = {"target": f"/a?{query}"}
    assert_charged(protocol, "query:k", request, values, lambda v: {"target": f"/a?k={quote(v)}"})


cookies = st.lists(
    st.builds(
        "{}{}{}".format,
        st.sampled_from(["k", "k", " k", "k\t", "K", "j", "", '"k"', "k\x0b", "j k", "k\xc2\xa0"]),
        st.sampled_from(["=", "=", "=", " = ", ""]),
        st.sampled_from(["a", "b", "c", '"d"', '"\\145"', '"\\f"']) | soup(*'ab "\\;=,', most=4),
    ),
    max_size=4,
).map(";".join)


@given(cookies)
@example("k=a b; k=c; k=d")
@example("k\x0b=a; k=c; k\x0b=d")
def test_cookie_key_is_what_the_frameworks_read(protocol, header):
    request = {"target": "/a", "headers": {"Cookie": header}}
    if protocol == "wsgi":
        django = django_cookies(header.encode("latin-1").decode())
        values = {FlaskRequest(make_environ(**request)).cookies.get("k"), django.get("k")}
    else:
        values = {StarletteRequest(make_scope(**request)).cookies.get("k")}
    values = {value for value in values if (value or "").isalpha()}
    assert_charged(
        protocol, "cookie:k", request, values, lambda v: request | {"headers": {"Cookie": f"k={v}"}}
    )


@given(soup(*"000179+-_ \n\u0660\u0667", most=5) | st.integers(0, 10**30).map("{:031}".format))
def test_param_key_is_the_number_that_int_reads(protocol, text):
    try:
        number = int(text)
    except ValueError:
        assume(False)
    request = {"target": f"/{quote(text)}/a"}
    assert_charged(protocol, "param:k", request, {str(number)}, lambda v: {"target": f"/{v}"})


def near(version, *numbers):
    kind = ipaddress.IPv4Address if version == 4 else ipaddress.IPv6Address
    size = 2 ** (32 if version == 4 else 128)
    return st.builds(
        lambda n, d: kind((n + d) % size), st.sampled_from(numbers), st.integers(-9, 9)
    )


addresses = near(4, 0, 10 << 24, 1 << 31) | near(6, 0, 0xFFFF << 32, 1 << 48, 1 << 64, 1 << 127)
networks = st.builds(
    lambda address, spare: ipaddress.ip_network(
        (address, max(address.max_prefixlen - spare, 0)), strict=False
    ),
    addresses,
    st.integers(0, 4) | st.integers(0, 128),
)


def by_value(address):
    return getattr(address, "ipv4_mapped", None) or address


def is_in(address, ranges):
    """An IPv6 range holds IPv4 addresses only if it is written as a range of mapped ones."""
    address = by_value(address)
    for network in ranges:
        if (first := by_value(network[0])).version != network.version:
            network = ipaddress.ip_network((first, network.prefixlen - 96))
        if address in network:
            return True
    return False


@given(st.lists(networks, max_size=8), st.lists(addresses, max_size=10))
@example([ipaddress.ip_network("::/0")], [ipaddress.ip_address("192.0.2.1")])
def test_ranges_that_overlap_or_touch_agree_with_ipaddress(protocol, ranges, peers):
    edges = [network[end] for network in ranges for end in (0, -1)]
    with fresh(Rule("none", rate=0), exempt=ranges) as guard:
        for peer in [each for each in peers + edges if str(each) != "0.0.0.0"]:
            assert (ask(protocol, guard, peer=str(peer)).status == 200) == is_in(peer, ranges), peer


HOPS = {"10.0.0.2": "10.0.0.2", "10.0.0.3:80": "10.0.0.3", "::ffff:10.0.0.4": "10.0.0.4"}
HOPS |= {"192.0.2.1": "192.0.2.1", "[2001:DB8::1]:443": "2001:db8::1", "fe80::1%1": "fe80::1"}
HOPS |= dict.fromkeys(["unknown", "10.0.0.2 10.0.0.3", "10.0.0.256", "[::1", "\xff", "10.0.0.2\0"])
hops = st.builds("{1}{0}{2}".format, st.sampled_from([*HOPS, ""]), *[soup(" ", "\t", most=2)] * 2)


@given(st.lists(st.lists(hops, max_size=4).map(",".join), max_size=3), st.integers(0, 4))
def test_client_is_found_by_walking_the_hops(protocol, lines, count):
    chain = [HOPS[hop.strip()] for hop in ",".join(lines).split(",") if hop.strip()][::-1]
    if count:
        expected = chain[count - 1] if count <= len(chain) else "10.0.0.1"
    else:
        others = itertools.dropwhile(lambda hop: (hop or "").startswith("10."), chain)
        expected = next(others, chain[-1] if chain else "10.0.0.1")
    seen, trusted = [], count or ["10.0.0.0/8"]
    with fresh(exempt=[lambda r: seen.append(r.client)], trusted_proxies=trusted) as guard:
        ask(protocol, guard, peer="10.0.0.1", headers=[("X-Forwarded-For", each) for each in lines])
    assert seen == [expected]


def age_by(header, now):
    found = re.fullmatch(r"(?:t=)?([0-9]*\.?[0-9]*)", header.split(",")[-1].strip())
    if not found or not found[1].strip(".") or len(found[1]) > 32:
        return None
    units = [1000**n for n in range(0 if "." in found[1] else 1, 8)]
    ages = [now - float(Fraction(found[1].rstrip(".")) / unit) for unit in units]
    return next((age for age in ages if -0.002 <= age <= 600), None)


@given(
    st.integers(-100, 700),
    st.sampled_from([1, 10**3, 10**6, 10**9]),
    st.integers(0, 6),
    st.sampled_from(["t=", ""]),
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(" .,0t=-e²\0")), max_size=2),
)
def test_request_start_is_read_or_ignored(protocol, age, unit, decimals, prefix, insertions):
    before = time.time()
    header = f"{prefix}{(before - age) * unit:.{decimals}f}"
    for at, extra in insertions:
        header = header[:at] + extra + header[at:]
    # Only the rule limits queue age, since a guard's overload would start a thread.
    with fresh(Rule("r", max_wait=600), trusted_proxies=1) as guard:
        ask(protocol, guard, headers={"X-Request-Start": header})
        counted = guard.stats()["overload"]["queue_age"]["sum"]
    least, most = age_by(header, before - 0.001), age_by(header, time.time() + 0.001)
    assume((least is None) == (most is None))
    assert counted == 0 if least is None else least <= counted <= max(most, 0)
