"""A service of 20 requests a day for each key, for real servers to run."""

import os

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

guard = Guard(
    "served",
    rules=[Rule("daily", rate="20/day", key="query:key")],
    exempt=["/healthz"],
    redis=os.environ["REDIS_URL"],
    redis_timeout=20,
    max_keys=1000,
)

# A server that loads the app before it forks hands its workers a guard that is connected.
guard.limiter("warm-up", "1/day").peek()


def _wsgi_view(environ, start_response):
    start_response("200 OK", [("Content-Length", "0")])
    return []


async def _asgi_view(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})


wsgi = WSGIMiddleware(_wsgi_view, guard)
asgi = ASGIMiddleware(_asgi_view, guard)
