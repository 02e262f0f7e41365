"""A rule in the form that the gate reads."""

cimport cython

from ..base.clock cimport NEVER
from ..shm.layout cimport ERRORS
from ..ratelimit.rate cimport Rate
from ..shm.records cimport tally
from ..overload.demand cimport UNSET

from ..ratelimit.charges import ON_OUTAGE
from ..overload.shedding import PRIORITIES


def count_error(Record record not None):
    """Count a failure of one of the rule's callables."""
    tally(record, ERRORS)


@cython.final
cdef class CompiledRule:
    """A rule's validated settings. Its callables are wrapped so that they never raise.

    No patterns, no methods or a limit of 0 mean "any". A queue of None is the server's default.
    """

    def __init__(self, Record record not None, *, patterns, methods, when, key, rates, cost,
                 charge_when, concurrency, concurrency_per_key, adaptive_limit, wait, queue,
                 breaker, shadow, on_outage, adaptive, priority, max_wait, exact,
                 per_key, ban, ban_after, headers, deadline, KeyLists lists not None):
        self.record = record
        self.patterns = tuple(patterns)
        self.methods = frozenset(methods) or None
        self.when = when
        self.key = tuple(key)
        self.lists = lists
        if isinstance(rates, Plans):
            self.plans = rates
        else:
            self.rates = tuple([<Rate?>rate for rate in rates])
        self.per_key = NamedRates(per_key) if per_key else None
        self.ban = Ban(0 if shadow else ban, ban_after)
        self.is_listed = headers and not shadow
        if callable(cost):
            self.find_cost = cost
        else:
            self.cost = cost
        self.charge_when = charge_when
        self.concurrency = concurrency
        if self.ban.length and charge_when is not None:  # a ban must see the running requests
            concurrency_per_key = concurrency_per_key or 1 << 30
        self.concurrency_per_key = concurrency_per_key
        self.adaptive_limit = adaptive_limit
        self.wait = 0 if shadow else wait
        self.queue = -1 if queue is None else queue
        self.breaker = breaker
        self.holds = bool(concurrency or concurrency_per_key or adaptive_limit or breaker)
        self.shadow = shadow
        self.adaptive = adaptive and not shadow
        self.is_global = not self.key
        self.priority = UNSET if shadow or callable(priority) else PRIORITIES.get(priority, UNSET)
        self.find_priority = priority if callable(priority) and not shadow else None
        self.max_wait = 0 if shadow else max_wait
        self.deadline = NEVER if shadow or not deadline else deadline
        self.on_outage = ON_OUTAGE[on_outage]
        self.exact = exact
