"""Learns of the error behind Django's 500, and keeps a refusal out of its log and the admins' mail.

Django announces the error with ``got_request_exception``, and then logs it. This imports no Django.
"""

import logging
import sys
from typing import Any

from pyguard._native.gate import VISIT
from pyguard.middleware._core.errors import note_error

_IS_ANSWERED = "_pyguard_is_answered"  # an attribute of an error whose 500 the adapter replaces


def hook_django() -> None:
    """Does nothing if Django is not in use, or for a second time."""
    if signals := sys.modules.get("django.core.signals"):
        signals.got_request_exception.connect(_note)


def _note(request: Any = None, **_: object) -> None:
    raw, error = getattr(request, "scope", None) or getattr(request, "META", {}), sys.exception()
    if VISIT in raw and note_error(raw, error):
        setattr(error, _IS_ANSWERED, True)
        logging.getLogger("django.request").addFilter(_is_not_answered)


def _is_not_answered(record: logging.LogRecord) -> bool:
    return not (record.exc_info and getattr(record.exc_info[1], _IS_ANSWERED, False))
