"""Calls whole apps with no server, as many clients in turn, and compares them.

What a limit adds is a small part of the request that it is taken from. So a framework's apps take
turns, in short batches, and the fastest batch of each counts. Each has a process of its own, as in
production: the interpreter would otherwise tune the framework's code to each of them in turn.
"""

import asyncio
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from ipaddress import IPv4Address

from werkzeug.test import create_environ

from benchmarks.report import Added, Row, at_least

ADDRESSES = [str(IPv4Address("198.18.0.0") + 13 * number) for number in range(10_000)]
LOOSE, USUAL, TIGHT = "3600000000/hour", "100/minute", "1/day"  # no client makes 100 requests
HEADERS = {"Host": "localhost", "User-Agent": "bench", "Accept": "*/*"}
ROUNDS, BATCH = 200, 50


def row(framework, ours, peer, theirs, target=None):
    """What a limit adds to a request that it admits."""
    return Row(
        f"{framework}, {ours}, against {peer}'s {theirs}",
        Added(f"{framework}: {ours}", f"{framework}: bare"),
        Added(f"{framework}: peer's {theirs}", f"{framework}: bare"),
        target and at_least(target),
    )


def refusal_row(framework, ours, peer, theirs, target=None):
    """A whole refused request."""
    return Row(
        f"{framework}, a whole {ours}, against {peer}",
        f"{framework}: {ours}",
        f"{framework}: peer's {theirs}",
        target and at_least(target),
    )


def _start(make_caller, kind):
    global _call
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # all on one core: cores differ
    _call = make_caller(kind)


def _warm_up():
    """Lets every client in once. Returns the next status, and whether it has rate-limit headers."""
    status, headers = _call(len(ADDRESSES) + BATCH)
    return status, "ratelimit" in str(headers).lower()


def _time_batch():
    _call(BATCH)  # the other apps have had the processor's caches
    start = time.perf_counter()
    _call(BATCH)
    return (time.perf_counter() - start) / BATCH


def time_apps(framework, make_caller, expected):
    """Each kind of app's seconds a request. ``expected`` has what `_warm_up` must find for it."""
    fork = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        apps = {
            kind: stack.enter_context(ProcessPoolExecutor(1, fork, _start, (make_caller, kind)))
            for kind in expected
        }
        assert {kind: app.submit(_warm_up).result() for kind, app in apps.items()} == expected
        rounds = [
            [app.submit(_time_batch).result() for app in apps.values()] for _ in range(ROUNDS)
        ]
    return {f"{framework}: {kind}": min(times) for kind, *times in zip(apps, *rounds, strict=True)}


def wsgi_caller(app, target):
    """A function that makes some requests, and returns the last one's status and headers."""
    template, clients = create_environ(target, headers=HEADERS), itertools.cycle(ADDRESSES)
    started = []

    def start_response(status, headers):
        started[:] = status, headers

    def call(times):
        for address in itertools.islice(clients, times):
            environ = template.copy()
            environ["REMOTE_ADDR"] = address
            body = app(environ, start_response)
            b"".join(body)
            if hasattr(body, "close"):
                body.close()
        return int(started[0][:3]), started[1]

    return call


def asgi_caller(app, target):
    """The same for an ASGI app. All batches run on one loop, as a server's requests do."""
    headers = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]
    template = {"type": "http", "method": "GET", "path": target, "query_string": b""}
    template["headers"] = headers
    clients, sent = itertools.cycle([(address, 50000) for address in ADDRESSES]), {}

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent[message["type"]] = message

    async def call(times):
        for client in itertools.islice(clients, times):
            scope = template.copy()
            scope["client"] = client
            await app(scope, receive, send)
        return sent["http.response.start"]["status"], sent["http.response.start"]["headers"]

    loop = asyncio.new_event_loop()
    return lambda times: loop.run_until_complete(call(times))
