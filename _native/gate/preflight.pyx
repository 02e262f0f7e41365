"""CORS preflights. A real one is free, but anyone can forge one, and some views run for any method.

Only the response shows whether it was real. So a preflight pays first, and gets its tokens back if
the answer is a preflight's. It is charged to three buckets of each rate:

    bucket     price                   if it cannot pay   after a preflight's answer
    own        the cost                passes             given back
    deposit    the cost                refused            given back
    count      a hundredth of a token  refused            kept

A client that is out of tokens must get its preflight through, or its browser hides the 429 that
follows. Its deposit is then the whole burst, so a forged preflight runs a view once on credit,
and not again until that bucket is full.

All three are charged in host memory. Tokens held over a round trip to Redis would be missed by the
page's other preflights, and by the request that follows. A forged one is charged in Redis later.
"""

from ..breaker.state_machine cimport IS_OPEN
from ..ratelimit.bans cimport prepare_ban
from ..ratelimit.charges cimport HOST, PREFLIGHT_COUNT_SALT, PREFLIGHT_DEPOSIT_SALT, Charge
from ..base.clock cimport as_seconds
from ..ratelimit.store cimport Store
from ..redis.fallback cimport FallbackStore
from ..ratelimit.rate cimport Rate
from ..base.siphash cimport rehash

from ..base.refusals import banned, rate_limited


cdef enum:
    PREFLIGHTS_PER_TOKEN = 100


cdef AppliedRule _charge(Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost):
    """Add a rule's charges, but not its slots."""
    permit.add_rule(rule, rates, key, cost, True)
    cdef AppliedRule applied = <AppliedRule>permit.last_applied
    applied.held = None
    return applied


cdef AppliedRule charge_preflight(
    Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost
):
    """Charge the three buckets, and return the first's entry. It takes slots, but no breaker."""
    cdef AppliedRule own
    cdef Charge* charge
    cdef Charge ban
    cdef Rate rate
    cdef double deposit
    cdef uint64_t delay
    cdef size_t i
    permit.add_rule(rule, rates, key, cost, True)
    own = <AppliedRule>permit.last_applied
    own.is_deposit = own.needs_slot = permit.request.has_deposit = True
    if rule.breaker is not None and not rule.shadow and rule.breaker.is_open():
        permit.request.deferred = own, rule.breaker.refusal(IS_OPEN)
    if not rates:
        return own
    permit.store.look(permit.charges + own.first, own.last - own.first)
    ban.delay = 0
    if rule.ban.length:  # a banned client is one that is out of tokens
        prepare_ban(&ban, rule.record, key)
        permit.store.look(&ban, 1)
    for i in range(own.first, own.last):
        charge = &permit.charges[i]  # adding a rule may move the charges
        charge.shadow = True
        rate = <Rate>charge.rate
        deposit, delay = cost, max(charge.delay, ban.delay)
        if delay > rule.wait:
            deposit = rate.shape.burst
            if not rule.shadow:
                refusal = banned if ban.delay else rate_limited
                permit.request.deferred = own, refusal(rule.record.name, as_seconds(delay))
        _charge(permit, rule, (rate,), rehash(key, PREFLIGHT_DEPOSIT_SALT),
                deposit).is_deposit = True
    _charge(permit, rule, rates, rehash(key, PREFLIGHT_COUNT_SALT),
            min(cost, 1) / PREFLIGHTS_PER_TOKEN)
    return own


cdef int keep_on_host(Permit permit) except -1:
    """Charge a preflight in host memory, unless another rule needs Redis for it anyway."""
    cdef AppliedRule applied = permit.applied_rules
    while applied is not None and applied.is_extra:
        applied = applied.next
    if (applied is None and permit.size and isinstance(permit.store, FallbackStore)
            and not (<FallbackStore>permit.store).uses_fallback()):
        permit.request.fleet = permit.store
        permit.store = Store(permit.store.attachment)
    return 0


cdef int _charge_fleet(Permit permit) except -1:
    """Have a forged preflight's own charges written back to Redis."""
    cdef FallbackStore fleet = permit.request.fleet
    cdef AppliedRule applied = permit.applied_rules
    cdef size_t i
    permit.request.fleet = None
    while applied is not None:
        for i in range(applied.first, applied.last if applied.needs_slot else applied.first):
            if permit.charges[i].taken and permit.charges[i].source == HOST:
                fleet.owe(&permit.charges[i])
        applied = applied.next
    return fleet.announce_debits()


cdef str _lower(text):
    return (text.decode("latin-1") if isinstance(text, bytes) else str(text)).strip().lower()


cdef bint _answers_a_preflight(int status, headers) except -1:
    """Whether a router or a CORS layer gave this response, and not a view.

    CORS headers alone prove nothing, since some layers add them to a view's response.
    """
    cdef dict found = {_lower(name): _lower(value) for name, value in headers}
    if "allow" in found:  # a router's answer; its 401 would tell a forger whether a password works
        return 200 <= status < 300
    cdef str size = found.get("content-length", ""), kind = found.get("content-type", "")
    if status == 204 or size == "0" or not (size or kind):
        return status < 300 and any([name.startswith("access-control-allow-") for name in found])
    # Starlette's layer says "OK", or why not.
    return ("access-control-allow-methods" in found and kind.startswith("text/plain")
            and (status == 400 or status == 200 and size in ("", "2")))


cpdef settle_preflight(Permit permit, int status, headers):
    """Give the tokens and slots back if this is a preflight's answer. Safe to repeat.

    Call it before the answer is sent: the browser's next request needs them.
    """
    cdef AppliedRule applied
    permit.merge_view_permits()
    if status != 405 and (permit.request.runs_view or not _answers_a_preflight(status, headers)):
        if permit.request.fleet is not None:
            _charge_fleet(permit)
        return
    applied = permit.applied_rules
    while applied is not None:
        if applied.is_deposit:
            applied.is_deposit = False
            permit.store.undo(permit.charges + applied.first, applied.last - applied.first)
            if applied.scaled is not None:
                applied.scaled.undo()
            if applied.held is not None:
                applied.held.release()
        applied = applied.next
