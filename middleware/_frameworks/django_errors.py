"""Finds the error behind Django's 500, and keeps refusals out of its log and the admins' mail.

Django announces the error with ``got_request_exception``, and then logs it. Error trackers listen
to that signal, so a view's refusal is answered before it where possible. This imports no Django.
"""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from pyguard._native.base.refusals import CURRENT_REFUSAL_LOG
from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.errors import note_error
from pyguard.middleware._core.escapes import escaped_refusal

_IS_ANSWERED = "_pyguard_is_answered"  # an attribute of an error whose 500 the adapter replaces


def hook_django(app: object = None) -> None:
    """Install the hooks once, if Django is loaded. ``app`` is a WSGI or ASGI app that we wrap."""
    if not (signals := sys.modules.get("django.core.signals")):
        return
    signals.got_request_exception.connect(_note, weak=False)  # each weak one adds a finalizer
    logging.getLogger("django.request").addFilter(_is_not_answered)
    for layer in _layers_and_routes(app):
        # Django's private list of ``process_exception`` hooks. The signal is the fallback.
        if isinstance(hooks := getattr(layer, "_exception_middleware", None), list):
            from pyguard.middleware._frameworks.django_answers import process_exception

            if process_exception not in hooks:
                hooks.append(process_exception)


def _layers_and_routes(app: object) -> Iterator[object]:
    """An app's layers, and those behind Channels' routers."""
    for layer in layers(app):
        yield layer
        if type(layer).__module__ == "channels.routing":
            yield from _layers_and_routes(getattr(layer, "application_mapping", {}).get("http"))
            for route in getattr(layer, "routes", ()):
                yield from _layers_and_routes(getattr(route, "callback", None))


def _note(request: Any = None, **_: object) -> None:
    raw, error = getattr(request, "scope", None) or getattr(request, "META", {}), sys.exception()
    if CONTEXT_KEY in raw and note_error(raw, error):
        setattr(error, _IS_ANSWERED, True)


def _is_not_answered(record: logging.LogRecord) -> bool:
    if record.exc_info:
        return not getattr(record.exc_info[1], _IS_ANSWERED, False)
    # A handler in REST framework or Ninja has made the 500, and Django has seen no error.
    raised = CURRENT_REFUSAL_LOG.get(None) if getattr(record, "status_code", 0) == 500 else None
    return not (raised and raised.errors and escaped_refusal(raised.errors, "django"))
