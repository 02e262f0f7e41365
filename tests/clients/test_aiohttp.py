"""What is particular to aiohttp."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from pyguard.clients.aiohttp import GuardedMiddleware


def with_aiohttp(guard, use, timeout=None, **settings):
    async def main():
        middlewares = [GuardedMiddleware(guard, **settings)]
        limit = aiohttp.ClientTimeout(total=timeout)
        async with aiohttp.ClientSession(middlewares=middlewares, timeout=limit) as session:
            return await use(session)

    return asyncio.run(main())


@pytest.mark.parametrize("parts", ["iter_any", "iter_chunks", "__aiter__"])
def test_aiohttp_body_that_breaks_in_any_iterator_fails(guard, make_upstream, parts):
    async def use(session):
        async with session.get(upstream.url) as response:
            return [part async for part in getattr(response.content, parts)()]

    upstream = make_upstream("cut")
    with pytest.raises(aiohttp.ClientPayloadError):
        with_aiohttp(guard, use)
    assert guard.stats()["breakers"][upstream.url]["failed"] == 1


def test_aiohttp_body_can_be_sent_on(guard, make_upstream):
    async def use(session):
        async with session.get(source.url) as response:
            assert isinstance(response.content, aiohttp.StreamReader)
            source.go_on.set()
            await session.put(sink.url, data=response.content, headers={"Content-Length": "4"})

    source, sink = make_upstream("slow"), make_upstream(200)
    with_aiohttp(guard, use)
    assert sink.seen == [("PUT", b"body")]


def test_aiohttp_total_is_passed_on_and_ends_the_call(guard, make_upstream):
    upstream = make_upstream(200, "hang")
    with_aiohttp(guard, lambda session: session.get(upstream.url), 60, propagate=True)
    assert 0 < int(upstream.timeouts[0]) <= 60_000
    with pytest.raises(TimeoutError):
        with_aiohttp(guard, lambda session: session.get(upstream.url), 0.05)
    assert guard.stats()["breakers"][upstream.url]["served"] == 2


def test_aiohttp_sends_the_callers_own_repeat_of_a_lost_request(guard, make_upstream):
    async def use(session):
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await session.get(upstream.url)
        return (await session.get(upstream.url)).status

    upstream = make_upstream("drop", 200)
    assert with_aiohttp(guard, use, retries=0) == 200


def test_aiohttp_websocket_holds_no_slot(guard):
    async def echo(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            await socket.send_str(message.data)
        return socket

    async def use(session):
        async with (
            RawTestServer(echo, host="127.0.0.1") as server,
            session.ws_connect(server.make_url("/")),
            session.ws_connect(server.make_url("/")) as second,
        ):
            await second.send_str("hello")
            return await second.receive_str()

    assert with_aiohttp(guard, use, concurrency=1) == "hello"
