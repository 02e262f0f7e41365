"""One service in each of several frameworks, whose views meet a refusal in each of several ways.

A path is /WAY, or /stream/WAY for a view that takes that way before its first chunk.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pyguard import Refused


class SDKError(Exception):
    pass


def take(way, limiter):
    if way == "ok":
        return "ok"
    if way == "thread":  # which does not have the request's context
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(take, "bare", limiter).result()
    if way == "handled":
        with suppress(Refused):
            limiter.acquire()
        raise KeyError("an unrelated bug")
    try:
        return limiter.acquire()
    except Refused as refusal:
        if way == "wrapped":
            raise SDKError("connection error") from refusal
        if way == "quoted":
            raise SDKError(f"request failed: {refusal}")  # noqa: B904
        if way == "bug":
            return {}["fallback"]
        if way == "own":
            return None
        raise


def _status(result):
    return 500 if result is None else 200


def _chunks(way, limiter):
    yield take(way, limiter).encode()


async def _async_chunks(way, limiter):
    await asyncio.sleep(0)
    yield take(way, limiter).encode()


def bottle(limiter):
    import bottle

    app = bottle.Bottle()
    app.get("/<way>")(lambda way: bottle.HTTPResponse("ok", _status(take(way, limiter))))
    app.get("/stream/<way>")(lambda way: _chunks(way, limiter))
    return app


def falcon(limiter):
    import falcon

    class Resource:
        def on_get(self, request, response, way):
            response.status = _status(take(way, limiter))

        def on_get_stream(self, request, response, way):
            response.stream = _chunks(way, limiter)

    app = falcon.App()
    app.add_route("/{way}", Resource())
    app.add_route("/stream/{way}", Resource(), suffix="stream")
    return app


def falcon_asgi(limiter):
    import falcon.asgi

    class Resource:
        async def on_get(self, request, response, way):
            response.status = _status(take(way, limiter))

        async def on_get_stream(self, request, response, way):
            response.stream = _async_chunks(way, limiter)

    app = falcon.asgi.App()
    app.add_route("/{way}", Resource())
    app.add_route("/stream/{way}", Resource(), suffix="stream")
    return app


def flask(limiter):
    import flask

    app = flask.Flask(__name__)
    app.add_url_rule("/<way>", "view", lambda way: ("ok", _status(take(way, limiter))))
    sized = {"Content-Length": "2", "Content-Type": "text/csv"}
    app.add_url_rule("/stream/<way>", "stream", lambda way: (_chunks(way, limiter), sized))
    return app


def quart(limiter):
    import quart

    app = quart.Quart(__name__)

    @app.get("/<way>")
    def view(way):  # in a thread
        return "ok", _status(take(way, limiter))

    @app.get("/stream/<way>")
    async def stream(way):
        return _async_chunks(way, limiter)

    return app


def litestar(limiter):
    import litestar
    from litestar.params import FromPath

    @litestar.get("/{way:str}", sync_to_thread=True)
    def view(way: FromPath[str]) -> litestar.Response:
        return litestar.Response("ok", status_code=_status(take(way, limiter)))

    @litestar.get("/stream/{way:str}")
    async def stream(way: FromPath[str]) -> litestar.response.Stream:
        return litestar.response.Stream(_async_chunks(way, limiter))

    return litestar.Litestar([view, stream], logging_config=None)


def fastapi(limiter):
    import fastapi
    from fastapi.responses import StreamingResponse

    app = fastapi.FastAPI()
    app.get("/{way}")(lambda way: fastapi.Response("ok", _status(take(way, limiter))))
    app.get("/stream/{way}")(lambda way: StreamingResponse(_chunks(way, limiter)))
    return app


def fastapi_with_middleware(limiter):
    app = fastapi(limiter)
    app.middleware("http")(lambda request, call_next: call_next(request))
    return app


def _django(limiter, chunks):
    """It takes the process's settings, so it is for a server of its own."""
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    sys.modules[__name__].urlpatterns = [
        path("<way>", lambda _, way: HttpResponse("ok", status=_status(take(way, limiter)))),
        path("stream/<way>", lambda _, way: StreamingHttpResponse(chunks(way, limiter))),
    ]
    to_stderr = {"version": 1, "handlers": {"all": {"class": "logging.StreamHandler"}}}
    to_stderr |= {"root": {"handlers": ["all"]}, "disable_existing_loggers": False}
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING=to_stderr)


def django(limiter):
    from django.core.wsgi import get_wsgi_application

    _django(limiter, _chunks)
    return get_wsgi_application()


def channels(limiter):
    from channels.routing import ProtocolTypeRouter, URLRouter
    from django.core.asgi import get_asgi_application
    from django.urls import re_path

    _django(limiter, _async_chunks)
    return ProtocolTypeRouter({"http": URLRouter([re_path("", get_asgi_application())])})


WSGI = [bottle, falcon, flask]
ASGI = [falcon_asgi, fastapi, fastapi_with_middleware, litestar, quart]
