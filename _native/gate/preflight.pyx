"""CORS preflights. A real one is free, but anyone can forge one, and some views run for any method.

Only the answer shows which it was. So a preflight pays first, and gets its tokens back if the
answer is a preflight's. It is charged to three buckets of each rate:

    bucket     price                   if it cannot pay   after a preflight's answer
    own        the cost                passes             given back
    deposit    the cost                refused            given back
    count      a hundredth of a token  refused            kept

A client that is out of tokens must get its preflight through, or its browser hides the 429 that
follows. Its deposit is then the whole burst, so a forged preflight runs a view once on credit,
and not again until that bucket is full.

All three are charged in host memory. Tokens held over a round trip to Redis would be missed by the
page's other preflights, and by the request that follows. Redis is told of a forged one afterwards.
"""

from ..breaker.state_machine cimport IS_OPEN
from ..ratelimit.charges cimport ASKED, HOST, Charge
from .applied cimport Claim
from ..base.clock cimport as_seconds
from ..ratelimit.store cimport Ledger
from ..redis.fallback cimport OutageLedger
from ..redis.script_call cimport TAKE
from ..ratelimit.rate cimport Rate
from ..base.siphash cimport vary

from ..base.refusals import rate_limited


cdef enum:
    PREFLIGHTS_PER_TOKEN = 100
    COUNT_BUCKET = 1
    DEPOSIT_BUCKET = 2


cdef Claim _claim_tokens(Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost):
    permit.claim(rule, rates, key, cost, True)
    cdef Claim claim = <Claim>permit.last_claim
    claim.hold = None
    return claim


cdef int claim_preflight(
    Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost
) except -1:
    """It takes the rule's slots, and meets no breaker."""
    cdef Claim own
    cdef Charge* charge
    cdef Rate rate
    cdef double deposit
    cdef size_t i
    permit.claim(rule, rates, key, cost, True)
    own = <Claim>permit.last_claim
    own.is_deposit = own.needs_slot = permit.request._has_deposit = True
    if rule.breaker is not None and not rule.shadow and rule.breaker.is_open():
        permit.request.deferred = rule, rule.breaker.refusal(IS_OPEN)
    if not rates:
        return 0
    permit.ledger.look(permit.charges + own.first, own.last - own.first)
    for i in range(own.first, own.last):
        charge = &permit.charges[i]  # a new claim may move the charges
        charge.shadow = True
        rate = <Rate>charge.rate
        deposit = cost
        if charge.delay > rule.wait:
            deposit = rate.shape.burst
            if not rule.shadow:
                permit.request.deferred = rule, rate_limited(
                    rule.record.name, as_seconds(charge.delay))
        _claim_tokens(permit, rule, (rate,), vary(key, DEPOSIT_BUCKET), deposit).is_deposit = True
    _claim_tokens(permit, rule, rates, vary(key, COUNT_BUCKET), min(cost, 1) / PREFLIGHTS_PER_TOKEN)
    return 0


cdef int keep_on_host(Permit permit) except -1:
    """Unless Redis has to be asked anyway, for a rule that takes it for an ordinary request."""
    cdef Claim claim = permit.claims
    while claim is not None and claim.repeat:
        claim = claim.next
    if (claim is None and permit.size and isinstance(permit.ledger, OutageLedger)
            and not (<OutageLedger>permit.ledger).is_alone()):
        permit.request.fleet = permit.ledger
        permit.ledger = Ledger(permit.ledger.attachment)
    return 0


cdef int _charge_fleet(Permit permit) except -1:
    """Take from Redis what the client's own buckets gave on this host. Nobody waits for it."""
    cdef OutageLedger fleet = permit.request.fleet
    cdef Claim claim = permit.claims
    cdef Charge charge
    cdef size_t i
    permit.request.fleet = None
    while claim is not None:
        for i in range(claim.first, claim.last if claim.needs_slot else claim.first):
            charge = permit.charges[i]
            if charge.taken and charge.source == HOST and not fleet.is_alone():
                charge.source, charge.taken = ASKED, False
                fleet._send(fleet.question(TAKE, &charge, 1))
        claim = claim.next
    return 0


cdef str _lower(text):
    return (text.decode("latin-1") if isinstance(text, bytes) else str(text)).strip().lower()


cdef bint _answers_a_preflight(int status, headers) except -1:
    """CORS headers alone show nothing, since some layers add them to what a view has answered."""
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
    cdef Claim claim
    permit.absorb_views()
    if status != 405 and (permit.request.runs_view or not _answers_a_preflight(status, headers)):
        if permit.request.fleet is not None:
            _charge_fleet(permit)
        return
    claim = permit.claims
    while claim is not None:
        if claim.is_deposit:
            claim.is_deposit = False
            permit.ledger.undo(permit.charges + claim.first, claim.last - claim.first)
            if claim.ration is not None:
                claim.ration.undo()
            if claim.hold is not None:
                claim.hold.release()
        claim = claim.next
