"""Real servers that change the peer, or remove the header that names the client."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn
from asgiref.wsgi import WsgiToAsgi

from pyguard import Rule
from pyguard.middleware import WSGIMiddleware
from tests.support.servers import Server, serve

CLIENT, CDN, BALANCER, EXEMPT = "203.0.113.7", "198.51.100.9", "10.0.0.5", "192.0.2.1"
TRUST = {
    "unset": None,
    "ranges": ["127.0.0.1", "10.0.0.0/8"],
    "cdn": ["127.0.0.1", "10.0.0.0/8", CDN],
    "count": 1,
    "named": ["127.0.0.1"],
    "elsewhere": ["10.0.0.0/8"],
}
FORGED = ["198.51.100.1", "198.51.100.2:4711", "[2001:db8::1]:80", EXEMPT, BALANCER, "junk", ""]
STAR = ["--proxy-headers", "--forwarded-allow-ips=*"]
FIRST_HOP = {
    "uvicorn": ("uvicorn", "asgi", STAR),
    "uvicorn, hidden": ("uvicorn", "frozen_asgi", STAR),
    "uvicorn, from a thread": ("uvicorn", "threaded_asgi", STAR),
    "uvicorn's layer in the app": ("uvicorn", "layered_asgi", ["--no-proxy-headers"]),
    "granian's ASGI": ("granian-asgi", "wrapped_asgi", [], "granian"),
    "granian's WSGI": ("granian-wsgi", "wrapped_wsgi", [], "granian"),
}
SOUND = {
    "uvicorn": ("uvicorn", "asgi", ["--proxy-headers"]),
    "hypercorn's ProxyFix": ("hypercorn", "wrapped_asgi", [], "fix"),
    "werkzeug's ProxyFix": ("gunicorn-sync", "wrapped_wsgi", [], "fix"),
}


def start(directory, kind, app, options=(), layer=""):
    env = {"TRUST": json.dumps(TRUST), "LAYER": layer}
    app = f"tests.native.http.proxied_app:{app}"
    return serve(kind, app, directory, workers=1, env=env, options=options)


def ask(server, trust, *hops, path="/", **headers):
    return server.get(path, {"X-Trust": trust, "X-Forwarded-For": ", ".join(hops), **headers})


def client_of(server, trust, *hops):
    return ask(server, trust, *hops).body.decode()


def named_client_of(server):
    """The client in ``client_header``, where X-Forwarded-For names others."""
    return ask(server, "named", FORGED[0], CDN, **{"X-Ip": CLIENT}).body.decode()


def is_shed(server, trust, *hops):
    stamp = {"X-Request-Start": f"t={time.time() - 300:.3f}"}
    return ask(server, trust, *hops, path="/fresh", **stamp).status == 503


@pytest.mark.parametrize("name", FIRST_HOP)
def test_client_cannot_choose_its_key_where_the_server_believes_anyone(tmp_path, name):
    with start(tmp_path, *FIRST_HOP[name]) as server:
        for trust in ("unset", "ranges", "count"):
            assert {client_of(server, trust, forged, CLIENT) for forged in FORGED} == {CLIENT}
            statuses = [ask(server, trust, each, CLIENT, path="/once").status for each in FORGED]
            assert statuses == [200] + [429] * (len(FORGED) - 1)
        assert client_of(server, "unset", CLIENT) == CLIENT
        assert named_client_of(server) == CLIENT
        assert client_of(server, "unset", FORGED[0], CLIENT, BALANCER) == CLIENT
        assert client_of(server, "unset", FORGED[0], "127.0.0.1") == "127.0.0.1"
        assert client_of(server, "cdn", FORGED[0], CLIENT, CDN, BALANCER) == CLIENT
        assert [is_shed(server, trust, CLIENT) for trust in ("unset", "ranges")] == [False, True]
        assert server.log.count("--forwarded-allow-ips") == 1


def test_uvicorn_is_found_from_another_thread_when_a_program_awaits_it(make_guard):
    def view(environ, start_response):
        start_response("200 OK", [])
        return []

    app = WsgiToAsgi(WSGIMiddleware(view, make_guard(Rule("once", rate="1/day"))))
    settings = {"forwarded_allow_ips": "*", "lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(app, **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        client = Server("uvicorn", listener.getsockname(), None, None)
        threads.submit(asyncio.run, server.serve([listener]))
        try:
            assert [ask(client, "", forged, CLIENT).status for forged in FORGED[:2]] == [200, 429]
        finally:
            server.should_exit = True


def test_client_that_goes_round_the_proxies_is_uvicorns_real_peer(tmp_path):
    with start(tmp_path, *FIRST_HOP["uvicorn"]) as server:
        assert {client_of(server, "elsewhere", forged) for forged in FORGED} == {"127.0.0.1"}
        assert not is_shed(server, "elsewhere", BALANCER)


def test_uvicorn_that_is_told_its_proxies_is_believed(tmp_path):
    options = ["--proxy-headers", f"--forwarded-allow-ips=127.0.0.1,{CDN}"]
    with start(tmp_path, "uvicorn", "asgi", options) as server:
        assert client_of(server, "unset", CLIENT, CDN) == CLIENT
        assert client_of(server, "unset", FORGED[0], CLIENT, CDN) == CLIENT
        assert client_of(server, "unset", BALANCER) == BALANCER
        assert "trusted_proxies" not in server.log


@pytest.mark.parametrize("name", SOUND)
def test_proxy_is_known_though_the_client_has_taken_its_place(tmp_path, name):
    with start(tmp_path, *SOUND[name]) as server:
        for trust in ("unset", "ranges"):
            assert {client_of(server, trust, forged, CLIENT) for forged in FORGED} == {CLIENT}
        assert is_shed(server, "ranges", CLIENT)


@pytest.mark.parametrize(
    ("kind", "options"), [("uvicorn", []), ("gunicorn-asgi", ["--forwarded-allow-ips=*"])]
)
def test_direct_client_gains_nothing_by_starting_with_its_own_address(tmp_path, kind, options):
    with start(tmp_path, kind, "asgi", options) as server:
        for trust in ("unset", "elsewhere"):
            assert client_of(server, trust, "127.0.0.1", CLIENT) == "127.0.0.1"
            assert not is_shed(server, trust, "127.0.0.1")


def test_waitress_is_named_when_it_removes_the_header(tmp_path):
    with start(tmp_path, "waitress", "wsgi") as server:
        assert [client_of(server, "ranges", CLIENT) for _ in range(3)] == ["127.0.0.1"] * 3
        assert server.log.count("--no-clear-untrusted-proxy-headers") == 1


def test_waitress_passes_the_header_on_as_the_warning_says(tmp_path):
    with start(tmp_path, "waitress", "wsgi", ["--no-clear-untrusted-proxy-headers"]) as server:
        assert server.get("/", {"X-Trust": "ranges"}).body == b"127.0.0.1"
        assert client_of(server, "ranges", FORGED[0], CLIENT) == CLIENT
        assert "X-Forwarded-For" not in server.log
