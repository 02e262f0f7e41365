"""Apps that are guarded by the rules.toml in the server's directory."""

from pyguard import Guard
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

guard = Guard.from_file("rules.toml")


def _wsgi(environ, start_response):
    start_response("200 OK", [("Content-Length", "0")])
    return []


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})


wsgi, asgi = WSGIMiddleware(_wsgi, guard), ASGIMiddleware(_asgi, guard)
