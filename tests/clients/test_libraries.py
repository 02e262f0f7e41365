"""What is particular to requests or to httpx."""

import asyncio
import io
import shutil

import httpx
import pytest
import requests

from pyguard import ConfigError
from pyguard.clients.httpx import AsyncGuardedTransport, GuardedTransport
from pyguard.clients.requests import GuardedAdapter
from tests.clients.conftest import Requests
from tests.support.processes import run_python
from tests.support.waiting import wait_until_async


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
    [({}, 2, 2), ({"timeout": 9}, 9, 9), ({"timeout": httpx.Timeout(1, read=None)}, 1, 2)],
)
def test_transport_fills_in_missing_timeouts(guard, given, connect, read):
    echo = httpx.MockTransport(lambda sent: httpx.Response(200, json=sent.extensions["timeout"]))
    with httpx.Client(transport=GuardedTransport(guard, echo, timeout=2, concurrency=1)) as client:
        answers = [client.get("http://engine.test", **given) for _ in range(2)]
    assert {(each.json()["connect"], each.json()["read"]) for each in answers} == {(connect, read)}


@pytest.mark.parametrize("step", ["hang", "stall", (503, {"Retry-After": "600"})])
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


@pytest.mark.parametrize(
    ("module", "loaded"),
    [("", ""), (".clients.httpx", "httpx"), (".clients.requests", "requests")],
)
def test_library_is_imported_only_when_used(module, loaded):
    code = f"import sys, pyguard{module}; print(*{{'httpx', 'requests'}} & set(sys.modules))"
    assert run_python(code).stdout == loaded + "\n"
