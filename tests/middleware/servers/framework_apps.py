"""The apps of frameworks.py, each behind a guard. The X-App header chooses one."""

from functools import cache

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.middleware.servers import frameworks

RULES = [Rule("address", rate="9999/day"), Rule("closed", path="/closed", rate="0/day")]

guard = Guard("frameworks", RULES, max_keys=1000)
spent = guard.limiter("spent", "1/day")
spent.allow()


@cache
def _guarded(middleware, name):
    return middleware(getattr(frameworks, name)(spent), guard)


def wsgi(environ, start_response):
    return _guarded(WSGIMiddleware, environ.get("HTTP_X_APP", "bottle"))(environ, start_response)


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        name = dict(scope["headers"]).get(b"x-app", b"falcon_asgi").decode()
        await _guarded(ASGIMiddleware, name)(scope, receive, send)
