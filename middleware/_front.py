"""What every adapter needs from a guard."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from pyguard._native.permit import EXCUSED, RAISED, VIEW_PERMITS, Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer, Answers
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard
from pyguard.middleware._lag import descriptor_behind, loop_lag

Raw = MutableMapping[str, Any]  # an environ or a scope


class Front:
    def __init__(self, guard: Guard) -> None:
        if not isinstance(guard, Guard):
            raise ConfigError(f"guard {show(guard)}: must be a pyguard.Guard")
        self.guard = guard
        self.gate = guard._gate
        self._answers = Answers(guard._settings.on_refusal)

    def enter(
        self,
        raw: Raw,
        asgi: bool,
        path: str | None = None,
        receive: object = None,
        is_exempt: bool = False,
    ) -> Permit:
        """An ASGI framework that has no ``receive`` to give has already read the body with it."""
        request = self.gate.proxies.request(raw, asgi, path)
        if asgi and self.gate.minds_queue_age:
            request._note_wait(descriptor_behind(receive), loop_lag(), receive is None)
        return self.gate.receive(request, self, is_exempt)

    def answer(self, permit: Permit, refusal: Refused) -> Answer:
        return self._answers.to(permit.request, refusal, permit.headers())

    def answer_from_view(self, raw: Raw, refusal: Refused, *, asgi: bool) -> Answer:
        """For a framework's error handler. The answer passes the adapter again on its way out."""
        excuse(raw)
        raw.setdefault(VIEW_PERMITS, []).append(None)
        return self._answers.to(self.gate.proxies.request(raw, asgi), refusal, ())


def guard_from(setting: object, where: str, **defaults: Any) -> Guard:
    """What a framework's ``PYGUARD`` setting describes."""
    if isinstance(setting, Guard):
        return setting
    if isinstance(setting, str | os.PathLike):
        return Guard.from_file(setting)
    if isinstance(setting, Mapping) and "name" in (arguments := {**defaults, **setting}):
        return Guard(**arguments)
    raise ConfigError(
        f'{where} must be a Guard, a dict of its arguments with a "name", or the path of a file'
    )


def layers(app: object) -> Iterator[Any]:
    """An app and those that it wraps, as far as their attributes show, from the outside in."""
    for _ in range(20):  # a proxy object can make up attributes without end
        if app is None:
            return
        app = getattr(app, "__self__", app)
        yield app
        app = getattr(app, "app", None) or getattr(app, "application", None)


def meet_django(app: object) -> None:
    """Django makes its 500 inside its handler, so a refusal in a view would never get past it."""
    base = sys.modules.get("django.core.handlers.base")
    for layer in layers(app) if base else ():
        if base and isinstance(layer, base.BaseHandler) and layer._exception_middleware is not None:
            from pyguard.middleware.django.answering import process_exception

            if process_exception not in layer._exception_middleware:
                layer._exception_middleware.append(process_exception)


def excuse(raw: Raw) -> None:
    """Tell the route's breaker that however this request ends, the route is not to blame."""
    raw[EXCUSED] = True


def note_error(raw: Raw, error: BaseException | None) -> None:
    """Show the route's breaker what is behind a framework's 500, since it may ignore that kind."""
    if isinstance(error, Exception):
        raw[RAISED] = error


def watch_input(environ: Raw) -> None:
    if "wsgi.input" in environ:
        environ["wsgi.input"] = _WatchedInput(environ)


class _WatchedInput:
    """``wsgi.input``, for noticing a client that leaves or sends rubbish half-way through its body.

    Frameworks turn that into a 500, with which one client could open a breaker for all.
    """

    def __init__(self, environ: Raw) -> None:
        self._stream = environ["wsgi.input"]
        self._environ = environ

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return watched(self._environ, found) if name.startswith("read") else found

    def __iter__(self) -> Iterator[bytes]:
        return iter(watched(self._environ, self._stream.readline), b"")


def watched(environ: Raw, talk_to_client: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return talk_to_client(*args, **kwargs)
        except Exception:
            excuse(environ)
            raise

    return call
