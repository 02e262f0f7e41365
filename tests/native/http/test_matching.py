"""Which rules apply to a request."""

import asyncio
from contextlib import closing

import bottle
import pytest
import quart

from pyguard import Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.native.http.routed_site import routed_site
from tests.support.clients import ASGIClient, Connection, call_wsgi, make_environ, make_scope


def none(**settings):
    return Rule("none", rate="0/hour", **settings)


def broken(request):
    raise KeyError("secret")


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("/login", "/login /login/ //login /%6Cogin /login?a=b /./login /a/../login", "/ /login/a"),
        ("/login/", "/login /login%0A /../login /login%2F", "/logins /a/login /?/login"),
        ("/users/<id>", "/users/1 /users//a/ /users/..", "/users /users/ /users/1/a"),
        ("/users/{id:int}/a", "/users/1/a /users/x/a", "/users/a /users/1/b"),
        ("/scan/*", "/scan /scan/ /scan/a/b /scan/../a", "/scanner /"),
        ("/files/<path:name>", "/files/a/b", "/file"),
        ("/café", "/caf%C3%A9 /caf\xc3\xa9", "/caf%E9 /cafe"),
        ("/", "/ // ?a", "/a"),
        (["/a", "/b/*"], "/a /b/c", "/c"),
        ("/a", "/a.json /a.mp3/ /a/.json /a.json%0A", "/a. /a.JSON /a.b.json /a.json/b /a.css"),
        ("/a/*", "/a.json /a/b.json", "/a.json/b /ab.json /a.js /a;b"),
        ("/v1/*", "/v1.json", "/v1.1 /v1.2b /v1.1/a"),
        ("/a.json", "/a.json /a.json.api", "/a /a.xml"),
        ("/login", "/lo%FFgin /%FF/login http://host/login;a", "/lo%C3%A9gin http://[/login"),
    ],
)
def test_pattern_matches_every_spelling_and_nothing_else(serve, pattern, matched, unmatched):
    client = serve(none(path=pattern))
    expected = dict.fromkeys(matched.split(), 429) | dict.fromkeys(unmatched.split(), 200)
    assert {target: client.get(target).status for target in expected} == expected


@pytest.mark.parametrize("pattern", ["/exports/*", "/exports"])
def test_format_suffix_does_not_dodge_a_rule_under_rest_framework(make_guard, pattern):
    targets = ["/exports/", "/exports.json", "/exports.json/"]
    with routed_site(make_guard(Rule("three", path=pattern, rate="3/day"))) as ask:
        assert [ask(target, method="POST").status for target in targets * 2] == [200] * 3 + [
            429
        ] * 3


def test_format_suffix_does_not_split_a_key_under_rest_framework(make_guard):
    rule = Rule("three", path="/exports/<id>", rate="3/day", key="param:id")
    with routed_site(make_guard(rule)) as ask:
        for name in ("7", "ann"):
            targets = [f"/exports/{name}{end}" for end in ("/", ".json", ".json/")]
            assert {ask(target).json for target in targets} == {name}
            assert {ask(target).status for target in targets} == {429}


class ClosingConnection(Connection):
    """As servers do, it reports a disconnect after the response. Quart 0.23 waits for that."""

    async def send(self, message):
        await super().send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.incoming.put_nowait({"type": "http.disconnect"})


def test_spellings_that_only_bottle_or_quart_routes_do_not_dodge_a_rule(make_guard):
    guard = make_guard(Rule("two", path="/login", rate="2/day"))
    wsgi, asgi = bottle.Bottle(), quart.Quart(__name__)

    async def view():
        return "in"

    wsgi.route("/login")(lambda: "in")
    asgi.route("/login")(view)
    for status in (200, 429):
        assert call_wsgi(WSGIMiddleware(wsgi, guard), make_environ("/lo%FFgin")).status == status
        scope = make_scope("http://localhost/login;a")
        connection = asyncio.run(ClosingConnection().run(ASGIMiddleware(asgi, guard), scope))
        assert connection.response.status == status


def test_bucket_belongs_to_the_rule_and_not_the_url(serve):
    client = serve(Rule("users", path="/users/<id>", rate="1/minute"))
    assert [client.get(f"/users/{n}").status for n in (1, 2)] == [200, 429]


def test_rule_that_fits_in_several_ways_charges_once(serve):
    client = serve(Rule("a", path=["/a/*", "/a/<x>", "/<x>/b"], rate="2/minute"))
    assert client.statuses(3, "/a/./b") == [200, 200, 429]


def test_app_sees_the_request_unchanged(serve):
    raw = serve(Rule("a", path="/a", rate="1/minute")).start("//a/./").admitted().raw
    assert raw.get("PATH_INFO", raw.get("path")) == "//a/./"


def test_paths_are_relative_to_the_mount(serve):
    client = serve(none(path="/*"), exempt=["/healthz"])
    assert [client.get(path, mount="/api").status for path in ("/healthz", "/a")] == [200, 429]


def test_second_reading_of_one_requests_path_adds_no_rule_to_the_next(make_guard):
    guard = make_guard(Rule("a", path="/apiary", rate="9/hour"), none(path="/ary"))
    with closing(ASGIClient(guard)) as client:
        statuses = [client.get("ary", mount="/api").status, client.get("/apiary").status]
    assert statuses == [429, 200]


def test_rule_that_one_request_does_not_meet_still_applies_to_the_next(serve):
    client = serve(none(path="/a", methods="POST"))
    assert [client.get("/a", method=each).status for each in ("GET", "POST") * 2] == [200, 429] * 2


@pytest.mark.parametrize(
    ("methods", "method", "status"),
    [("POST", "POST", 429), ("post", "pOsT", 429), ("POST", "GET", 200), ("GET", "HEAD", 429)],
)
def test_methods(serve, methods, method, status):
    assert serve(none(methods=methods)).get(method=method).status == status


@pytest.mark.parametrize(
    ("when", "status"), [(lambda r: None, 200), (lambda r: "yes", 429), (broken, 429)]
)
def test_when_decides_and_a_broken_one_applies_the_rule(serve, when, status):
    assert serve(none(when=when)).get().status == status


def test_callables_see_the_same_request_under_both_protocols(serve):
    seen = []
    headers = [("X-A", "1"), ("x-a", "2"), ("Content-Type", "a/b")]
    serve(none(when=seen.append)).get("/caf%C3%A9?a", method="PUT", headers=headers, peer="::1")
    [request] = seen
    assert (request.method, request.path, request.client) == ("PUT", "/café", "::1")
    assert dict(request.headers) == {"host": "localhost", "x-a": "1,2", "content-type": "a/b"}
    assert (request.headers["X-a"], request.headers.get("X-B")) == ("1,2", None)
    assert {id(request.environ), id(request.scope)} == {id(None), id(request.raw)}


@pytest.mark.parametrize(
    ("pattern", "exempt", "limited"),
    [
        ("/healthz", "/healthz /healthz?a", "/healthz/ //healthz /healthz/../login /healthz%0A"),
        ("/healthz/", "/healthz/", "/healthz /a/../healthz/"),
        ("/static/*", "/static/a/b.css", "/static/../a /static/%2e%2e%2fa /static//a /statics"),
        ("/ping/<id>", "/ping/1", "/ping/ /ping/.. /ping/1/2"),
        ("/ping/<id>", "/ping/1.json", "/ping/.json /ping/.json/ /ping/%0A /ping/%FF /ping.json"),
        ("/.ping", "/.ping", "/.ping.json /"),
        ("/static/*", "/static/.a", "/static.json"),
    ],
)
def test_exemption_is_no_wider_than_it_reads(serve, pattern, exempt, limited):
    client = serve(none(), exempt=[pattern])
    expected = dict.fromkeys(exempt.split(), 200) | dict.fromkeys(limited.split(), 429)
    assert {target: client.get(target).status for target in expected} == expected


def test_exempt_range_is_the_clients_and_not_its_proxys(serve):
    client = serve(none(), exempt=["10.0.0.0/8"], trusted_proxies=["10.0.0.1"])
    asks = [("10.0.0.2", ""), ("10.0.0.1", "10.0.0.2"), ("10.0.0.1", "10.0.0.2, 192.0.2.1")]
    asks += [("192.0.2.1", "10.0.0.2"), ("10.0.0.1", "junk")]
    statuses = [client.get(peer=peer, headers={"X-Forwarded-For": to}).status for peer, to in asks]
    assert statuses == [200, 200, 429, 429, 429]


def test_exempt_predicate_and_a_broken_one_exempts_nothing(serve):
    client = serve(none(), exempt=[broken, lambda request: request.method == "PUT"])
    assert [client.get(method=method).status for method in ("PUT", "GET")] == [200, 429]


def test_exempt_request_passes_a_full_rule_and_an_open_breaker_and_costs_nothing(serve):
    client = serve(
        Rule("all", rate="2/hour", concurrency=1, breaker={"min_calls": 1}), exempt=["/healthz"]
    )
    assert client.statuses(30, "/healthz", outcome=500) == [500] * 30
    call = client.start().admitted()
    assert client.get("/healthz").status == 200
    assert [call.finish(500).status, client.get().status] == [500, 503]
    response = client.get("/healthz")
    assert (response.status, response.headers.get("RateLimit")) == (200, None)


def test_disabled_or_closed_guard_refuses_nothing(serve):
    assert serve(none(), enabled=False).get().status == 200
    client = serve(none(), Rule("slot", concurrency=1))
    client.guard.close()
    assert client.get().status == 200
