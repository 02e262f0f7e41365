"""Learns of the error behind Django's 500, and keeps a refusal out of its log and the admins' mail.

Django announces the error with ``got_request_exception``, and then logs it. This imports no Django.
"""

import logging
import sys
from typing import Any

from pyguard._native.gate import VISIT
from pyguard._native.refusals import RAISED_IN_REQUEST
from pyguard.middleware._core.errors import note_error
from pyguard.middleware._core.escapes import escaped_refusal

_IS_ANSWERED = "_pyguard_is_answered"  # an attribute of an error whose 500 the adapter replaces


def hook_django() -> None:
    """Does nothing if Django is not in use, or for a second time."""
    if signals := sys.modules.get("django.core.signals"):
        signals.got_request_exception.connect(_note, weak=False)  # each weak one adds a finalizer
        logging.getLogger("django.request").addFilter(_is_not_answered)


def _note(request: Any = None, **_: object) -> None:
    raw, error = getattr(request, "scope", None) or getattr(request, "META", {}), sys.exception()
    if VISIT in raw and note_error(raw, error):
        setattr(error, _IS_ANSWERED, True)


def _is_not_answered(record: logging.LogRecord) -> bool:
    if record.exc_info:
        return not getattr(record.exc_info[1], _IS_ANSWERED, False)
    # A handler in REST framework or Ninja has made the 500, and Django has seen no error.
    raised = RAISED_IN_REQUEST.get(None) if getattr(record, "status_code", 0) == 500 else None
    return not (raised and raised.errors and escaped_refusal(raised.errors, "django"))
