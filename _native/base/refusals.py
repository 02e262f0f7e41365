"""The exceptions by which a guard refuses, and how to find one inside another exception."""

import sys
from contextvars import ContextVar
from opcode import opmap
from typing import Any

CURRENT_REFUSAL_LOG: ContextVar[Any] = ContextVar("pyguard.raised")  # see refusal_log.pyx

CAUSES = ("rate", "breaker", "slot", "scaled", "outage", "ban")  # why a rule may refuse


class Refused(Exception):
    """A request or call that a guard did not admit.

    ``retry_after`` is the seconds to wait, or ``None`` where no wait would help. ``name`` is the
    rule, limiter or breaker that refused, and ``status`` the HTTP status of the answer.
    ``cause`` is "rate", "ban", "block", "breaker", "slot", "scaled", "outage", "deadline" or
    "queue_age". ``shed`` is true for "scaled", "deadline" and "queue_age".

    ``key`` is what the request was counted by: an address, a value, or a tuple of those. It is
    ``None`` for a limit that all clients share. It may be a client's secret, so do not log it.
    A pickled or copied refusal does not have it.
    """

    __module__ = "pyguard"
    status = 503
    shed = False
    cause = "slot"
    key: Any = None

    def __init__(
        self, message: str = "", *, retry_after: float | None = None, name: str | None = None
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.name = name
        if (refusal_log := CURRENT_REFUSAL_LOG.get(None)) is not None:
            refusal_log.note(self)

    def __str__(self) -> str:
        # A framework calls this to log what it has caught: perhaps an SDK's error that wraps this
        # refusal, or a refusal from another thread. The request learns of those in no other way.
        if (refusal_log := CURRENT_REFUSAL_LOG.get(None)) and (error := sys.exception()):
            refusal_log.note(error)
        return super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues store a pickled exception, and a key may be a secret or have no pickled form.
        state = {name: its for name, its in vars(self).items() if name != "key"}
        return type(self), self.args, state


class RateLimited(Refused):
    """A bucket has too few tokens, or its key is banned: 429."""

    __module__ = "pyguard"
    status = 429
    cause = "rate"


class BreakerOpen(Refused):
    """A breaker is open, or all of its probes are in flight: 503."""

    __module__ = "pyguard"
    cause = "breaker"


class Overloaded(Refused):
    """The request is ``shed``, no slot is free, or ``on_outage="deny"`` applies: 503."""

    __module__ = "pyguard"


class Blocked(Refused):
    """The client's address is in a blocked range: 403."""

    __module__ = "pyguard"
    status = 403
    cause = "block"


_MAX_DEPTH = 32  # a chain of causes can be a loop
_RAISE_FROM = bytes([opmap["RAISE_VARARGS"], 2])


def find_refusal(error: BaseException | None) -> Refused | None:
    """The refusal that an error is, or that it wraps. A group must hold nothing but refusals."""
    for _ in range(_MAX_DEPTH):
        if error is None or isinstance(error, Refused):
            return error
        if not isinstance(error, Exception):  # a cancellation is never a refusal
            break
        if isinstance(error, ExceptionGroup):
            found = [find_refusal(each) for each in error.exceptions]
            return found[0] if all(found) else None
        error = _wrapped_by(error)
    return None


def _wrapped_by(error: Exception) -> BaseException | None:
    """The exception that ``error`` wraps: its cause, or a context that it holds or quotes.

    A context alone proves nothing, since a bug in an ``except`` block has one too. Starlette makes
    the context the cause when it raises an error again, so then the first ``raise`` decides.
    """
    cause, context = error.__cause__, error.__context__
    if cause is not None and (context is None or context is cause or _was_raised_from(error)):
        return cause
    inner = cause or context
    if inner is None or any(part is inner for part in (*error.args, *vars(error).values())):
        return inner
    try:
        text = BaseException.__str__(inner)
        return inner if text and text in str(error) else None
    except Exception:
        return None


def _was_raised_from(error: Exception) -> bool:
    """Whether the instruction that first raised ``error`` was a ``raise ... from``."""
    if (entry := error.__traceback__) is None:
        return True
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry.tb_frame.f_code.co_code[entry.tb_lasti :].startswith(_RAISE_FROM)


# Nobody knows when a slot or a probe will come back, so this is a guess.
_SOON = 1.0


def rate_limited(name: str, retry_after: float | None) -> RateLimited:
    why = "can never admit this cost" if retry_after is None else "has too few tokens"
    return RateLimited(f"limit {name!r} {why}", retry_after=retry_after, name=name)


def banned(name: str, retry_after: float | None) -> RateLimited:
    refusal = RateLimited(f"limit {name!r} has banned this key", retry_after=retry_after, name=name)
    refusal.cause = "ban"
    return refusal


def breaker_open(name: str, retry_after: float) -> BreakerOpen:
    return BreakerOpen(f"breaker {name!r} is open", retry_after=retry_after or _SOON, name=name)


def of_key(refusal: Refused, key: object) -> Refused:
    refusal.key = None if key == "" else key
    return refusal


def blocked(address: str) -> Refused:
    return of_key(Blocked("the client's address is blocked"), address)


def shed() -> Overloaded:
    refusal = Overloaded("the request has queued for too long", retry_after=_SOON)
    refusal.shed, refusal.cause = True, "queue_age"
    return refusal


def out_of_time() -> Overloaded:
    refusal = Overloaded("the request's deadline has passed", retry_after=_SOON)
    refusal.shed, refusal.cause = True, "deadline"
    return refusal


def scaled_down(name: str, retry_after: float) -> Overloaded:
    refusal = Overloaded(f"limit {name!r} is scaled down", retry_after=retry_after, name=name)
    refusal.shed, refusal.cause = True, "scaled"
    return refusal


def redis_unavailable(name: str) -> Overloaded:
    refusal = Overloaded(f"limit {name!r} cannot reach Redis", retry_after=_SOON, name=name)
    refusal.cause = "outage"
    return refusal


def overloaded(name: str) -> Overloaded:
    return Overloaded(f"{name!r} has no free slot", retry_after=_SOON, name=name)


def key_is_busy(name: str) -> Overloaded:
    """The client's own excess, so a 429: its callers must not take the service to be overloaded."""
    refusal = Overloaded(f"{name!r} has no free slot for this key", retry_after=_SOON, name=name)
    refusal.status = 429
    return refusal
