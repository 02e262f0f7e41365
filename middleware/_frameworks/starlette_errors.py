"""Sends refusals through the exception handlers of Starlette and FastAPI. It imports neither."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pyguard._native.base.refusals import BreakerOpen, Overloaded, RateLimited, Refused, key_is_busy
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard.middleware._core.adapter import handle_error
from pyguard.middleware._core.answers import Answer, failure_logger
from pyguard.middleware._core.errors import Raw
from pyguard.middleware._core.messages import App, Receive, Send, send_answer, with_refusal_headers

_MAX_DEPTH = 100  # a proxy object can make up attributes without end
_log_failure = failure_logger("an exception handler")


class Handling(NamedTuple):
    app: object
    handler: Callable[..., Any]
    error: Exception  # what the handler is given


def hook_starlette(wrapped: object) -> Any:
    """Add our handler to every Starlette app in ``wrapped``. Returns the main app, if any."""
    root = None
    for app, is_mounted in _apps(wrapped):
        # Without this, each app would pass a refusal to its handler for server errors.
        if Refused not in app.exception_handlers:
            app.add_exception_handler(Refused, _handle)
        root = root if is_mounted else app
    return root


def _apps(outermost: object) -> Iterator[tuple[Any, bool]]:
    """The Starlette apps behind any middleware and routers, and whether each is mounted."""
    starlette = sys.modules.get("starlette.applications")
    seen: dict[int, object] = {}
    ahead = [(outermost, False, 0)]
    while starlette and ahead:
        app, is_mounted, depth = ahead.pop()
        if app is None or id(app) in seen or depth > _MAX_DEPTH:
            continue
        seen[id(app)] = app
        if isinstance(app, starlette.Starlette):
            yield app, is_mounted
        if isinstance(routes := getattr(app, "routes", None), list):
            ahead += [(route, True, depth + 1) for route in routes]
        ahead.append((getattr(app, "app", None), is_mounted, depth + 1))


async def _handle(connection: Any, refusal: Refused) -> App:
    scope = connection.scope
    # A WebSocket has no 500 to prevent, and it may be too late for an HTTP answer.
    if scope["type"] == "websocket" or (answer := handle_error(scope, refusal)) is None:
        raise refusal
    root = getattr(scope[CONTEXT_KEY].adapter, "starlette_app", None)
    handling = find_handling(refusal, answer, scope, root)
    return await response_to(handling, answer, scope, connection.receive)


def has_own_handler(scope: Raw, refusal: Refused) -> bool:
    """Whether Starlette has given this refusal to a handler of the app's."""
    return _handler_of_class(_handlers(scope.get("app")), refusal) is not None


def statuses_with_handlers(apps: list[Any]) -> set[int]:
    """The statuses of the refusals whose body may come from a handler of these apps."""
    return {
        refusal.status
        for refusal in (RateLimited(), key_is_busy(""), BreakerOpen(), Overloaded())
        for app in apps
        if _find_handler(_handlers(app), refusal, Answer(refusal.status, [], b"", is_default=True))
    }


def find_handling(refusal: Refused, answer: Answer, scope: Raw, root: Any) -> Handling | None:
    """How the request's own app handles the refusal, or else the ``root`` app, if either does."""
    own = scope.get("app")
    for app in (root,) if own is root or own is None else (own, root):
        if app is not None and (found := _find_handler(_handlers(app), refusal, answer)):
            return Handling(app, *found) if scope["type"] == "http" else None
    return None


async def response_to(
    handling: Handling | None, answer: Answer, scope: Raw, receive: Receive
) -> App:
    """The response from a handler, or ``answer`` if there is none or it fails."""
    if handling is not None:
        app, handler, given = handling
        try:
            response = await _call(handler, given, {"app": app, **scope}, receive)
            return _with_headers_of(response, answer)
        except Exception as error:
            _log_failure(error)
    return lambda scope, _, send: send_answer(scope, send, answer)


def _handlers(app: Any) -> dict[Any, Callable[..., Any]]:
    starlette = sys.modules.get("starlette.applications")
    return app.exception_handlers if starlette and isinstance(app, starlette.Starlette) else {}


def _handler_of_class(handlers: dict[Any, Any], refusal: Refused) -> Any:
    """The app's handler for the refusal's class. One for ``Exception`` would make it a 500."""
    for base in type(refusal).__mro__:
        if base in handlers and handlers[base] is not _handle and issubclass(base, Refused):
            return handlers[base]
    return None


def _find_handler(
    handlers: dict[Any, Any], refusal: Refused, answer: Answer
) -> tuple[Callable[..., Any], Exception] | None:
    if not handlers:
        return None
    if handler := _handler_of_class(handlers, refusal):
        return handler, refusal
    kind = (sys.modules.get("fastapi") or sys.modules["starlette.exceptions"]).HTTPException
    handler = handlers.get(refusal.status)
    if handler is None and answer.is_default:
        for base in kind.__mro__:
            if base is Exception or (handler := handlers.get(base)) is not None:
                break
    if handler is None or getattr(handler, "__module__", "") == "fastapi.exception_handlers":
        return None
    wait = {name: value for name, value in answer.headers if name == "Retry-After"}
    error = kind(refusal.status, headers=wait)
    error.__cause__ = refusal
    return handler, error


async def _call(handler: Callable[..., Any], error: Exception, scope: Raw, receive: Receive) -> App:
    request = sys.modules["starlette.requests"].Request(scope, receive)
    if inspect.iscoroutinefunction(handler):
        response = await handler(request, error)
    else:
        in_thread = sys.modules["starlette.concurrency"].run_in_threadpool
        response = await in_thread(handler, request, error)
    response = await response if inspect.isawaitable(response) else response
    if not callable(response):
        raise TypeError("an exception handler must return a response")
    return response  # type: ignore[no-any-return]


def _with_headers_of(response: App, answer: Answer) -> App:
    async def respond(scope: Raw, receive: Receive, send: Send) -> None:
        async def complete(message: Raw) -> None:
            is_start = message["type"] == "http.response.start"
            await send(with_refusal_headers(message, answer) if is_start else message)

        await response(scope, receive, complete)

    return respond
