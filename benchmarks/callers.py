"""Calls whole apps in this process, as many clients in turn, and compares them.

What a limit adds is a hundredth of the request that it is taken from. So a framework's apps take
turns, in short batches, and the fastest batch of each counts.
"""

import itertools
from ipaddress import IPv4Address

from werkzeug.test import create_environ

from benchmarks.report import Added, Row, at_least

ADDRESSES = [str(IPv4Address("198.18.0.0") + 13 * number) for number in range(10_000)]
LOOSE, USUAL, TIGHT = "3600000000/hour", "100/minute", "1/day"  # no client makes 100 requests
HEADERS = {"Host": "localhost", "User-Agent": "bench", "Accept": "*/*"}
BATCH = 50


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


def warm_up(call):
    """Lets every client in once. Returns the next status, and whether it has rate-limit headers."""
    status, headers = call(len(ADDRESSES) + BATCH)
    return status, "ratelimit" in str(headers).lower()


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


def asgi_caller(app, target, loop):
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

    return lambda times: loop.run_until_complete(call(times))
