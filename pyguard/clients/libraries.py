"""What a call must know of an HTTP library: mostly its exception classes."""

from typing import NamedTuple

from pyguard._native.base.refusals import BreakerOpen, RateLimited, Refused


class Refusals(NamedTuple):
    """The refusals that are also errors of one library."""

    breaker_open: type[Refused]
    overloaded: type[Refused]
    rate_limited: type[Refused]
    out_of_time: type[Refused]

    def translate(self, refusal: Refused, upstream: str | None) -> Refused:
        if isinstance(refusal, BreakerOpen):
            kind = self.breaker_open
        elif isinstance(refusal, RateLimited):
            kind = self.rate_limited
        else:
            kind = self.out_of_time if refusal.cause == "deadline" else self.overloaded
        error = kind(str(refusal))
        vars(error).update(vars(refusal), name=upstream)
        return error


class Library(NamedTuple):
    upstream_errors: tuple[type[Exception], ...]  # failures of the upstream
    caller_errors: tuple[type[Exception], ...]  # the library's other errors
    timeouts: tuple[type[Exception], ...]  # those of either kind that are time-outs
    read_timeout: type[Exception]  # an attempt that raises it has used up the call's timeout
    refusals: Refusals
    status: str = "status_code"  # the attribute of a response
