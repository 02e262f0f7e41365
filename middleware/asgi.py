"""The ASGI adapter."""

import signal
import sys
from functools import partial
from typing import Any

from pyguard._native.adapters.asgi import Entrance
from pyguard._runtime.logs import catch_errors
from pyguard.guard import Guard, parts_of
from pyguard.middleware._asgi_adapter import ASGIAdapter, GuardedSend, GuardedSocket, HoldTimer
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.messages import App, Receive, Send
from pyguard.middleware._core.worker_start import connect
from pyguard.middleware._frameworks.django_errors import hook_django
from pyguard.middleware._frameworks.starlette_errors import hook_starlette


def _ends_by_a_signal() -> bool:
    """Whether this is uvicorn, which raises SIGTERM again once it has shut down: no exit hook runs.

    Elsewhere the end of a lifespan may mean nothing. Mangum runs one around every request.
    """
    return str(getattr(signal.getsignal(signal.SIGTERM), "__module__", "")).startswith("uvicorn.")


class ASGIMiddleware:
    """Guards an ASGI app: its HTTP requests and its WebSocket handshakes.

    app.add_middleware(ASGIMiddleware, guard=guard)
    """

    def __init__(self, app: App, guard: Guard) -> None:
        self.app = app
        self.guard = guard
        self._adapter = ASGIAdapter(guard, app)
        self._requests = Entrance(self._adapter, GuardedSend, HoldTimer())
        self._sockets = Entrance(self._adapter, GuardedSocket, HoldTimer())
        self._is_hooked = False
        self._root_path = ""

    async def __call__(self, scope: Raw, receive: Receive, send: Send) -> None:
        if not self._is_hooked:
            self._hook_app(scope)
        if scope["type"] == "http":
            entrance = self._requests
        elif scope["type"] == "websocket":
            entrance = self._sockets
        else:
            self._adapter.gate.attachment.refresh()  # join the fleet before the first request
            connect(self.guard)
            if scope["type"] == "lifespan" and _ends_by_a_signal():
                send = partial(self._send_lifespan, send)
            return await self.app(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        wrapper = entrance.admit(scope, receive, send)
        try:
            if (apps_receive := wrapper.begin()) is False:
                apps_receive = await wrapper.wait_or_refuse()
            if apps_receive is not False:
                await self.app(scope, apps_receive, wrapper)
                while not wrapper.finish():
                    await wrapper.release(None)
        except BaseException as error:
            if not await wrapper.fail(error):
                raise
        finally:
            wrapper.end()
        return None

    async def _send_lifespan(self, send: Send, message: Any) -> None:
        if message["type"] in ("lifespan.shutdown.complete", "lifespan.shutdown.failed"):
            parts_of(self.guard).goodbye.say()
        await send(message)

    def _hook_app(self, scope: Raw) -> None:
        """Hook into the app's framework. This waits for the first call, when all routes exist."""
        hook_django(self.app)
        wrapped = hook_starlette(self.app)
        # FastAPI strips this before it routes, so rules must too.
        self._root_path = getattr(wrapped, "root_path", "")
        self._adapter.starlette_app = wrapped or scope.get("app")
        self._is_hooked = scope["type"] != "lifespan"  # a lifespan handler may mount more
        app = self._adapter.starlette_app
        if self._is_hooked and app and "pyguard.middleware.fastapi" in sys.modules:
            from pyguard.middleware._frameworks.starlette_routes import register_limits

            effect = "each is registered at its first request"
            catch_errors(register_limits, "listing view limits", None, effect)(
                app, scope, self.guard
            )
