"""The ASGI adapter."""

import sys

from pyguard._runtime.logs import catch_errors
from pyguard.guard import Guard
from pyguard.middleware._asgi_adapter import ASGIAdapter, GuardedSend, GuardedSocket
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.messages import App, Receive, Send
from pyguard.middleware._core.worker_start import connect
from pyguard.middleware._frameworks.django_errors import hook_django
from pyguard.middleware._frameworks.starlette_errors import hook_starlette


class ASGIMiddleware:
    """Guards an ASGI app: its HTTP requests and its WebSocket handshakes.

    app.add_middleware(ASGIMiddleware, guard=guard)
    """

    def __init__(self, app: App, guard: Guard) -> None:
        self.app = app
        self.guard = guard
        self._adapter = ASGIAdapter(guard, app)
        self._hooks = GuardedSend.hooks_for(self._adapter)
        self._socket_hooks = GuardedSocket.hooks_for(self._adapter)
        self._gate = self._adapter.gate
        self._is_hooked = False
        self._root_path = ""

    async def __call__(self, scope: Raw, receive: Receive, send: Send) -> None:
        if not self._is_hooked:
            self._hook_app(scope)
        wrap: type[GuardedSend]
        if scope["type"] == "http":
            wrap, hooks = GuardedSend, self._hooks
        elif scope["type"] == "websocket":
            wrap, hooks = GuardedSocket, self._socket_hooks
        else:
            self._gate.attachment.refresh()  # join the fleet before the first request
            connect(self.guard)
            return await self.app(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        permit = self._gate.admit(scope, True, self._adapter, receive)
        wrapper = wrap(hooks, permit, receive, send)
        try:
            if not permit.is_admitted:
                if permit.waiting and not await wrapper.wait():
                    return None
                if permit.refusal is not None:
                    return await wrapper.refuse(permit.refusal)
            await self.app(scope, wrapper.begin(), wrapper)
            if wrapper.held is not None:
                await wrapper.release(None)
        except BaseException as error:
            if not await wrapper.fail(error):
                raise
        else:
            wrapper.finish()
        finally:
            wrapper.end()
        return None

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
