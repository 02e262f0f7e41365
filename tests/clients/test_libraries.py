"""What is particular to requests, httpx or httpx2."""

import asyncio
import io
import shutil
import signal
import threading
from contextlib import closing

import anyio
import httpx
import httpx2
import pytest
import requests
import urllib3

from pyguard import ConfigError, Refused
from pyguard.clients import httpx as guarded_httpx
from pyguard.clients import httpx2 as guarded_httpx2
from pyguard.clients.httpx import AsyncGuardedTransport, GuardedTransport
from pyguard.clients.requests import GuardedAdapter
from tests.clients.conftest import Httpx, Requests
from tests.support.processes import run_python
from tests.support.waiting import wait_until, wait_until_async


def copy(raw):
    raw.decode_content = True
    shutil.copyfileobj(raw, sink := io.BytesIO())
    return sink.getvalue()


def buffer(raw):
    raw.auto_close = False
    with io.TextIOWrapper(io.BufferedReader(raw)) as text:
        return text.read().encode()


@pytest.mark.parametrize("read", [copy, buffer, b"".join])
def test_raw_body_is_still_a_file(guard, make_upstream, read):
    upstream, client = make_upstream(200), Requests(guard, concurrency=1)
    response = client.open(upstream.url)
    assert read(response.raw) == b"body"
    assert client.send(upstream.url).ok


def test_redirects_cookies_and_digest_logins_need_one_slot(guard, make_upstream):
    upstream = make_upstream(
        (302, {"Location": "/next", "Set-Cookie": "a=b"}),
        (401, {"WWW-Authenticate": 'Digest realm="r", nonce="n"'}),
        200,
    )
    client = Requests(guard, concurrency=1)
    assert client.send(upstream.url, auth=requests.auth.HTTPDigestAuth("ann", "secret")).ok
    assert client.session.cookies["a"] == "b"
    assert guard.stats()["breakers"][upstream.url]["served"] == 3


def test_adapter_with_retries_of_its_own_is_refused(guard):
    GuardedAdapter(guard, requests.adapters.HTTPAdapter(pool_maxsize=50))
    with pytest.raises(ConfigError, match="max_retries"):
        GuardedAdapter(guard, requests.adapters.HTTPAdapter(max_retries=3))


@pytest.mark.parametrize(
    ("given", "connect", "read"),
    [
        ({}, 2, 2),
        ({"timeout": 9}, 9, 9),
        ({"timeout": httpx.Timeout(1, read=None)}, 1, 2),
        ({"timeout": 5}, 5, 5),
        ({"timeout": 5.0}, 5, 5),
        ({"timeout": httpx.Timeout(5.0)}, 5, 5),
    ],
)
@pytest.mark.parametrize("to_client", [True, False])
def test_transport_fills_in_only_missing_timeouts(guard, given, to_client, connect, read):
    echo = httpx.MockTransport(lambda sent: httpx.Response(200, json=sent.extensions["timeout"]))
    transport = GuardedTransport(guard, echo, timeout=2, concurrency=1)
    with httpx.Client(transport=transport, **(given if to_client else {})) as client:
        answers = [client.get("http://engine.test", **({} if to_client else given)) for _ in "ab"]
    assert {(each.json()["connect"], each.json()["read"]) for each in answers} == {(connect, read)}


@pytest.mark.parametrize("step", ["hang", "stall", (502, {"Retry-After": "400"})])
def test_cancelled_call_frees_its_slot(guard, make_upstream, step):
    upstream = make_upstream(step, 200)

    async def main():
        transport = AsyncGuardedTransport(guard, timeout=600, concurrency=1, max_pause=600)
        async with httpx.AsyncClient(transport=transport) as client:
            call = asyncio.create_task(client.get(upstream.url))
            await wait_until_async(lambda: upstream.seen and len(upstream.script) == 1)
            call.cancel()
            await asyncio.wait([call])
            assert call.cancelled()
            return await client.get(upstream.url)

    assert asyncio.run(main()).status_code == 200


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("step", "ran", "failed"),
    [("hang", 4, 1), ("hang", 3.9, 0), ("stall", 4, 1), ("stall", 3.9, 0)],
)
def test_cancelled_call_fails_if_it_has_hung(
    guard, make_upstream, clock, backend, step, ran, failed
):
    upstream = make_upstream(step)
    with guard.breaker(upstream.url).permit():
        clock.advance(1)

    async def main():
        async def note(response):
            answers.append(response)

        answers, transport = [], AsyncGuardedTransport(guard, timeout=600)
        client = httpx.AsyncClient(transport=transport, event_hooks={"response": [note]})
        async with client, anyio.create_task_group() as tasks:
            tasks.start_soon(client.get, upstream.url)
            while not (upstream.seen if step == "hang" else answers):
                await anyio.sleep(0.002)
            await anyio.wait_all_tasks_blocked()
            clock.advance(ran)
            tasks.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert guard.stats()["breakers"][upstream.url]["failed"] == failed


@pytest.mark.parametrize(("kind", "failed"), [("text/event-stream", 0), ("text/plain", 1)])
def test_quiet_event_stream_has_not_hung(guard, clock, kind, failed):
    class Quiet(httpx.SyncByteStream):
        def __iter__(self):
            yield b"hello"
            clock.advance(600)
            raise KeyboardInterrupt

    inner = httpx.MockTransport(
        lambda _: httpx.Response(200, headers={"Content-Type": kind}, stream=Quiet())
    )
    with pytest.raises(KeyboardInterrupt):
        httpx.Client(transport=GuardedTransport(guard, inner)).get("http://engine.test")
    assert guard.stats()["breakers"]["http://engine.test:80"]["failed"] == failed


@pytest.mark.parametrize(("timeout", "failed"), [(90, 0), (None, 1)])
def test_long_poll_may_wait_as_long_as_its_timeout_allows(guard, clock, timeout, failed):
    def answer(request):
        if request.url.path == "/poll":
            clock.advance(60)
            guard.stats()  # looks for hung calls, as any other call would
        return httpx.Response(200, stream=httpx.ByteStream(b""))

    transport = GuardedTransport(guard, httpx.MockTransport(answer), timeout=timeout)
    with httpx.Client(transport=transport, base_url="http://engine.test") as client:
        client.get("/login")
        client.get("/poll")
    assert guard.stats()["breakers"]["http://engine.test:80"]["failed"] == failed


@pytest.mark.parametrize("library", [Requests, Httpx])
def test_call_that_a_signal_interrupts_has_hung(guard, make_upstream, library):
    class TimeLimitError(Exception):
        pass

    def interrupt(*_):
        raise TimeLimitError

    def send_signal():
        wait_until(lambda: upstream.seen)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    upstream, client = make_upstream("hang"), library(guard, timeout=60)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    (thread := threading.Thread(target=send_signal)).start()
    try:
        with closing(client), pytest.raises(TimeLimitError):
            client.send(upstream.url)
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, previous)
    assert guard.stats()["breakers"][upstream.url]["failed"] == 1


def fetch(client, url):
    async def fetch_async():
        async with client:
            return await client.get(url)

    if isinstance(client, httpx.AsyncClient | httpx2.AsyncClient):
        return asyncio.run(fetch_async())
    with client:
        return client.get(url)


KINDS = [(httpx.Client, GuardedTransport), (httpx.AsyncClient, AsyncGuardedTransport)]


@pytest.mark.parametrize(("client", "transport"), KINDS)
def test_transport_sends_nothing_to_a_proxy_unasked(
    guard, make_upstream, monkeypatch, client, transport
):
    upstream, proxy = make_upstream(200), make_upstream(203)
    monkeypatch.setenv("http_proxy", proxy.url)
    private = client(transport=transport(guard), trust_env=False)
    assert (fetch(private, upstream.url).status_code, proxy.seen) == (200, [])


@pytest.mark.parametrize("client", [httpx.Client, httpx.AsyncClient])
def test_guarded_client_keeps_its_own_transports(guard, make_upstream, monkeypatch, client):
    upstream, proxy = make_upstream(200), make_upstream(203)
    mounts = {"http://": httpx.MockTransport(lambda _: httpx.Response(202))}
    monkeypatch.setenv("http_proxy", proxy.url)
    for options, status in [({}, 203), ({"trust_env": False}, 200), ({"mounts": mounts}, 202)]:
        guarded = guarded_httpx.guard_client(guard, client(**options))
        assert fetch(guarded, upstream.url).status_code == status
    assert guard.stats()["breakers"][upstream.url]["served"] == 3


@pytest.mark.parametrize("client", [httpx.Client, httpx.AsyncClient])
def test_host_that_skips_the_proxy_is_guarded_once(guard, make_upstream, monkeypatch, client):
    upstream, proxy = make_upstream(200), make_upstream(203)
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", httpx.URL(upstream.url).host)
    assert fetch(guarded_httpx.guard_client(guard, client()), upstream.url).status_code == 200
    assert guard.stats()["breakers"][upstream.url]["served"] == 1


def test_only_an_unguarded_client_can_be_guarded(guard):
    with pytest.raises(ConfigError, match="needs an httpx client, not Session"):
        guarded_httpx.guard_client(guard, requests.Session())
    with pytest.raises(ConfigError, match="guarded already"):
        guarded_httpx.guard_client(guard, httpx.Client(transport=GuardedTransport(guard)))


LIBRARIES = ["aiohttp", "httpx", "httpx2", "requests"]


@pytest.mark.parametrize("library", ["", *LIBRARIES])
def test_library_is_imported_only_when_used(library):
    module = library and f".clients.{library}"
    code = f"import sys, pyguard{module}; print(*set({LIBRARIES}) & set(sys.modules))"
    assert run_python(code).stdout == library + "\n"


def test_client_of_the_other_httpx_is_refused(guard):
    with pytest.raises(ConfigError, match="needs an httpx client, not Client from httpx2"):
        guarded_httpx.guard_client(guard, httpx2.Client(verify=False))


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_httpx2_client_is_guarded_whole(guard, kind):
    echo = httpx2.MockTransport(lambda sent: httpx2.Response(200, json=sent.extensions["timeout"]))
    client = guarded_httpx2.guard_client(guard, getattr(httpx2, kind)(transport=echo), timeout=2)
    assert fetch(client, "http://engine.test").json()["read"] == 2
    assert guard.stats()["breakers"]["http://engine.test:80"]["served"] == 1


@pytest.mark.parametrize(
    "timeout", [(60, 0.05), urllib3.Timeout(total=0.05), urllib3.Timeout(connect=60, read=0.05)]
)
def test_every_form_of_timeout_survives_a_deadline(guard, make_upstream, within, timeout):
    with pytest.raises(requests.ReadTimeout) as caught:
        within(3600, Requests(guard).send, make_upstream("hang").url, timeout=timeout)
    assert not isinstance(caught.value, Refused)


def test_callers_request_is_left_as_it_was(guard, make_upstream, within):
    upstream = make_upstream(200)
    prepared = requests.Request("GET", upstream.url).prepare()
    response = within(9, Requests(guard, propagate=True).session.send, prepared)
    assert (response.request, dict(prepared.headers)) == (prepared, {})
    request = httpx.Request("GET", upstream.url, extensions={"timeout": {"read": 60}})
    within(9, Httpx(guard, propagate=True).client.send, request)
    assert (list(request.headers), request.extensions) == (["host"], {"timeout": {"read": 60}})
    assert None not in upstream.timeouts


def test_full_pool_that_meets_the_deadline_is_not_the_upstreams(guard, make_upstream, within):
    upstream = make_upstream(200, "stall")
    inner = httpx.HTTPTransport(verify=False, limits=httpx.Limits(max_connections=1))
    with httpx.Client(transport=GuardedTransport(guard, inner, timeout=60)) as client:
        client.get(upstream.url)
        with client.stream("GET", upstream.url), pytest.raises(Refused):
            within(0.05, client.get, upstream.url)
    assert guard.stats()["breakers"][upstream.url]["failed"] == 0
