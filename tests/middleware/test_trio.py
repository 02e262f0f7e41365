"""ASGI on trio's event loop, as under Hypercorn's trio worker."""

import trio

from pyguard import Rule
from pyguard.middleware import ASGIMiddleware
from tests.support.clients import make_scope


def app_that_waits_for(event):
    async def app(scope, receive, send):
        await event.wait()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    return app


async def ask(app, statuses):
    async def send(message):
        if "status" in message:
            statuses.append(message["status"])

    await app(make_scope(), trio.sleep_forever, send)


def test_waiters_get_the_slot_in_turn(make_guard):
    guard, statuses = make_guard(Rule("slot", concurrency=1, wait=60, queue=2)), []

    async def main():
        event = trio.Event()
        app = ASGIMiddleware(app_that_waits_for(event), guard)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(ask, app, statuses)
            while not statuses:
                await trio.lowlevel.checkpoint()
            event.set()

    trio.run(main)
    assert statuses == [503, 200, 200, 200]


def test_redis_is_asked(make_guard, redis_server):
    rule = Rule("two", rate="2/day")
    guard, statuses = make_guard(rule, redis=redis_server.url, redis_timeout=60, clock=None), []

    async def main():
        event = trio.Event()
        event.set()
        for _ in range(3):
            await ask(ASGIMiddleware(app_that_waits_for(event), guard), statuses)

    trio.run(main)
    assert statuses == [200, 200, 429]
    assert guard.stats()["redis"]["calls"] == 3
