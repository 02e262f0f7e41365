"""Decides what an answer means for the breaker, whether to retry it, and after how long."""

import re
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Literal

from pyguard.clients.settings import ClientSettings

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_TRANSIENT = (502, 503, 504)


def parse_retry_after(header: str | None, now: float) -> float | None:
    """Return the header's delay in seconds, or ``None`` if it is invalid. ``now`` is wall time."""
    text = (header or "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    try:
        date = parsedate_to_datetime(text)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return None


def _is_deliberate(status: int, asked: float | None) -> bool:
    """Whether the upstream chose to refuse. ``asked`` is the answer's ``Retry-After``."""
    return status == 429 or (status == 503 and asked is not None)


def judge_status(
    settings: ClientSettings, status: int, asked: float | None
) -> Literal["success", "failure", "declined", "neither"]:
    if settings.failure_statuses is not None:
        if status in settings.failure_statuses:
            return "failure"
        return "neither" if _is_deliberate(status, asked) else "success"
    if _is_deliberate(status, asked):
        return "neither" if status == 429 else "declined"
    return "failure" if status >= 500 else "success"


def is_transient(settings: ClientSettings, status: int, asked: float | None) -> bool:
    """Whether an answer is worth a retry."""
    if settings.retry_statuses is not None:
        return status in settings.retry_statuses
    return status in _TRANSIENT and not _is_deliberate(status, asked)


def pause_before_retry(
    settings: ClientSettings, attempts: int, asked: float | None, jitter: float
) -> float | None:
    """The seconds to wait, or ``None`` for no retry. ``jitter`` is a random number from 0 to 1."""
    least = asked or 0.0
    if attempts > settings.retries or least > settings.max_pause:
        return None
    # Add jitter even to the longest Retry-After, or all callers that got it would return at once.
    return least + jitter * min(settings.backoff * 2.0 ** (attempts - 1), settings.max_pause)
