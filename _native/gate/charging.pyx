"""Works out a request's key, rates and cost under each of its rules, for its permit to take."""

from libc.stdint cimport uint64_t

from ..http.keys cimport KeyHashes, hash_key, request_key
from ..http.request cimport Request
from ..ratelimit.charges cimport time_to_earn
from ..ratelimit.named cimport rates_of
from .applied cimport AppliedRule
from .matching cimport USUAL_METHODS
from .preflight cimport charge_preflight, keep_on_host


cdef inline void _set_key(AppliedRule applied, uint64_t digest, Match match, list results) noexcept:
    """Of this entry, and of any that follow it."""
    while applied is not None:
        applied.match, applied.results = match, results
        applied.listed_key = request_key(digest, match, results)
        applied = applied.next


cdef int apply_rule(CompiledRule rule, Match match, Permit permit, bint preflight) except -1:
    cdef Request request = permit.request
    cdef tuple rates = rule.rates
    cdef double cost = rule.cost
    cdef KeyHashes key, bucket  # they differ if `rate` has failed: see plans.pyx
    cdef bint is_repeated
    cdef list results = None
    key.first = key.last = rule.record.seed
    if rates or rule.plans is not None or rule.concurrency_per_key:
        results = hash_key(&permit.store.attachment.secret, rule.key, request, match, None, &key)
    is_repeated = key.last != key.first
    bucket, other_rates = key, rates
    if rule.plans is not None:
        plan = rule.plans.find(request)
        rates = rule.plans.rates_for(plan, &bucket.first)
        other_rates = rule.plans.rates_for(plan, &bucket.last) if is_repeated else ()
    if rule.per_key is not None:
        if (own := rates_of(rule.per_key, key.first)) is not None:
            rates, bucket.first = own, key.first
        if is_repeated and (own := rates_of(rule.per_key, key.last)) is not None:
            other_rates, bucket.last = own, key.last
    if rule.find_cost is not None and (rates or other_rates):
        cost = rule.find_cost(request)
    # A preflight with two values for its key is charged as a normal request.
    if preflight and not is_repeated:
        own = charge_preflight(permit, rule, rates, bucket.first, cost)
        _set_key(own, key.first, match, results)
        return 0
    permit.add_rule(rule, rates, bucket.first, cost, False)
    _set_key(<AppliedRule>permit.last_applied, key.first, match, results)
    if rule.ban.length:
        permit.add_ban(key.first)
    if is_repeated:
        permit.add_rule(rule, other_rates, bucket.last, cost, True)
        _set_key(<AppliedRule>permit.last_applied, key.last, match, results)
        (<AppliedRule>permit.last_applied).listed_key.is_last = True
        if rule.ban.length:
            permit.add_ban(key.last)
    return 0


cdef Permit _costliest(CompiledRule rule, Match match, Permit permit):
    """Apply the rule under the real and each override method. Return the costliest permit."""
    cdef Request request = permit.request
    cdef Permit trial, costliest = None
    cdef double most = 0, nanoseconds
    cdef size_t i
    for method in (None, *sorted(request.other_methods() & USUAL_METHODS)):
        trial, nanoseconds = Permit.__new__(Permit), 0
        trial.store, trial.request = permit.store, request
        request.shown_method = method
        try:
            apply_rule(rule, match, trial, False)
        finally:
            request.shown_method = None
        for i in range(trial.size):
            nanoseconds += time_to_earn(&trial.charges[i])
        if costliest is None or nanoseconds > most:
            costliest, most = trial, nanoseconds
    return costliest


cdef int add_rules(Permit permit, tuple rules, list matches) except -1:
    """Add the rules that match to the permit. Nothing is taken yet."""
    cdef Request request = permit.request
    cdef CompiledRule rule
    cdef Match match
    cdef bint preflight = request.is_preflight()
    for match in matches:
        rule = <CompiledRule>rules[match.rule]
        if (rule.plans is not None or rule.find_cost is not None) and request.other_methods():
            permit.merge(_costliest(rule, match, permit))
        else:
            apply_rule(rule, match, permit, preflight and rule.methods is None)
    if preflight:
        keep_on_host(permit)
    return 0
