"""Decides whether to retry an attempt, and after how long. The retry budget may still refuse."""

import re
from datetime import UTC
from email.utils import parsedate_to_datetime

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


def pause_before_retry(
    settings: ClientSettings, attempts: int, status: int | None, asked: float | None, jitter: float
) -> float | None:
    """The seconds to wait, or ``None`` for no retry.

    ``status`` is ``None`` if no answer came, ``asked`` is the answer's ``Retry-After``, and
    ``jitter`` is a random number from 0 to 1.
    """
    is_transient = status is None or status in _TRANSIENT or (status == 429 and asked is not None)
    least = asked or 0.0
    if not is_transient or attempts > settings.retries or least > settings.max_pause:
        return None
    # Add jitter even to the longest Retry-After, or all callers that got it would return at once.
    return least + jitter * min(settings.backoff * 2.0 ** (attempts - 1), settings.max_pause)
