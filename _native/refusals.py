"""The ways in which a guard says no."""

CAUSES = ("rate", "breaker", "slot", "scaled", "outage")  # for which a rule may refuse


class Refused(Exception):
    """A request or call that a guard did not admit.

    ``retry_after`` is the seconds to wait, or ``None`` where no wait would help. ``name`` is the
    rule, limiter or breaker that refused, and ``status`` the HTTP status of the answer.
    ``cause`` is "rate", "breaker", "slot", "scaled", "outage" or "queue_age".
    """

    __module__ = "pyguard"
    status = 503
    shed = False
    cause = "slot"

    def __init__(
        self, message: str = "", *, retry_after: float | None = None, name: str | None = None
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.name = name


class RateLimited(Refused):
    """A bucket has too few tokens: 429."""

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


# Nobody knows when a slot or a probe will come back, so this is a guess.
_SOON = 1.0


def rate_limited(name: str, retry_after: float | None) -> RateLimited:
    why = "can never admit this cost" if retry_after is None else "has too few tokens"
    return RateLimited(f"limit {name!r} {why}", retry_after=retry_after, name=name)


def breaker_open(name: str, retry_after: float) -> BreakerOpen:
    return BreakerOpen(f"breaker {name!r} is open", retry_after=retry_after or _SOON, name=name)


def shed() -> Overloaded:
    refusal = Overloaded("the request has queued for too long", retry_after=_SOON)
    refusal.shed, refusal.cause = True, "queue_age"
    return refusal


def scaled_down(name: str, retry_after: float) -> Overloaded:
    refusal = Overloaded(f"limit {name!r} is scaled down", retry_after=retry_after, name=name)
    refusal.shed, refusal.cause = True, "scaled"
    return refusal


def unverifiable(name: str) -> Overloaded:
    refusal = Overloaded(f"limit {name!r} needs Redis, which is away", retry_after=_SOON, name=name)
    refusal.cause = "outage"
    return refusal


def overloaded(name: str) -> Overloaded:
    return Overloaded(f"{name!r} has no free slot", retry_after=_SOON, name=name)
