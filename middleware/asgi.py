"""The ASGI adapter."""

from pyguard.guard import Guard
from pyguard.middleware._core.django_errors import hook_django
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.exchange import ASGIAdapter, Exchange
from pyguard.middleware._core.messages import App, Receive, Send
from pyguard.middleware._core.starlette import hook_starlette


class ASGIMiddleware:
    """Guards an ASGI app: its HTTP requests and its WebSocket handshakes.

    app.add_middleware(ASGIMiddleware, guard=guard)
    """

    def __init__(self, app: App, guard: Guard) -> None:
        self.app = app
        self.guard = guard
        self._adapter = ASGIAdapter(guard)
        self._gate = self._adapter.gate
        self._has_met_app = False
        self._root_path = ""

    async def __call__(self, scope: Raw, receive: Receive, send: Send) -> None:
        if not self._has_met_app:
            self._meet_app(scope)
        if scope["type"] not in ("http", "websocket"):
            self._gate.attachment.refresh()  # so as to join the fleet before the first request
            return await self.app(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        gate, adapter = self._gate, self._adapter
        if gate.minds_queue_age:
            permit = adapter.admit(scope, True, None, receive)
        else:
            permit = gate.admit(scope, True, adapter, receive)
        exchange = Exchange(adapter, permit, receive, send)
        try:
            if permit.waiting and not await exchange.wait():
                return None
            if permit.refusal is not None:
                return await exchange.refuse(permit.refusal)
            await self.app(scope, exchange.begin(), exchange)
            if exchange.held is not None:
                await exchange.release(None)
        except BaseException as error:
            if not await exchange.fail(error):
                raise
        else:
            permit.finish(exchange.status or 500, None, False)
        finally:
            exchange.end()
        return None

    def _meet_app(self, scope: Raw) -> None:
        """Put off until the first call, when its routes are all there."""
        hook_django(self.app)
        wrapped = hook_starlette(self.app)
        # FastAPI strips this before it routes, so rules must too.
        self._root_path = getattr(wrapped, "root_path", "")
        self._adapter.starlette_app = wrapped or scope.get("app")
        self._has_met_app = scope["type"] != "lifespan"  # which may mount more
