"""Reads keys and their buckets for the command, as the gate would find them. Nothing is charged."""

cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.bans cimport forget_strikes, prepare_ban
from ..ratelimit.bucket cimport CALENDAR, tokens_left
from ..ratelimit.calendars cimport enter_window
from ..ratelimit.charges cimport LOCAL, Charge, look_all, overwrite, prepare, until_full
from .applied cimport AppliedRule
from ..base.clock cimport as_seconds
from .charging cimport apply_rule
from .gate cimport Gate
from ..shm.host cimport Attachment, refresh
from ..http.keys cimport key_values, network_of
from ..ratelimit.named cimport rates_of
from ..http.paths cimport Match
from .permit cimport Permit
from ..redis.debits cimport Claim
from ..redis.script_call cimport ScriptCall, empty_script_call
from ..ratelimit.rate cimport RATES_PER_LIMIT, Rate
from ..ratelimit.store cimport LOOK
from ..shm.records cimport Record
from ..http.request cimport Request
from .rule cimport CompiledRule


@cython.final
cdef class Peek:
    """The buckets of one key under one rule or limiter, as host memory has them."""

    cdef Record record
    cdef Attachment attachment
    cdef tuple rates
    cdef Charge[RATES_PER_LIMIT + 1] charges
    cdef size_t size
    cdef bint has_ban  # the last charge is then the ban's

    def script_call(self):
        """Return the script call that reads these buckets from Redis, or None if none is needed."""
        cdef ScriptCall script_call = empty_script_call(LOOK, self.size, 0, 1)
        cdef size_t i
        for i in range(self.size):
            self.charges[i].extra = 0
            if self.charges[i].shape.burst:
                script_call.append(&self.charges[i], Claim(0, 0, 0))
        return script_call if script_call.size else None

    def answer(self, ScriptCall script_call not None, bytes reply not None):
        """Take the buckets' state from Redis's reply. Return False if the reply is malformed."""
        cdef size_t i, asked = 0
        if not script_call.read(reply, 0, script_call.size, 0):
            return False
        for i in range(self.size):
            if self.charges[i].shape.burst and asked < script_call.size:
                self.charges[i] = script_call.parts[asked].charge
                asked += 1
        return True

    def refill(self):
        cdef size_t i
        for i in range(self.size):
            overwrite(&self.attachment.host.table, self.attachment.clock, &self.charges[i], 0)
        if self.has_ban:
            forget_strikes(&self.charges[self.size - 1])

    @property
    def banned_for(self):
        return self.charges[self.size - 1].delay / 1e9 if self.has_ban else 0.0

    def buckets(self):
        return [
            {
                "limit": (<Rate>self.rates[i]).count,
                "period": self.charges[i].shape.period / 1e9,
                "window": "calendar" if self.charges[i].shape.kind == CALENDAR else "rolling",
                "burst": self.charges[i].shape.burst,
                "remaining": tokens_left(self.charges[i].shape, self.charges[i].debt),
                "retry_after": as_seconds(self.charges[i].delay),
                "reset_after": until_full(&self.charges[i]) / 1e9,
            }
            for i in range(self.size - self.has_ban)
        ]


cpdef Peek peek_at_key(Record record, tuple rates, uint64_t key, bint has_ban, double cost=1):
    """Peek at the buckets of a hashed key."""
    if record is None:
        raise TypeError("a peek needs a record")
    cdef Peek peek = Peek.__new__(Peek)
    cdef size_t i
    peek.record, peek.attachment, peek.rates = record, record.attachment, rates
    peek.size = min(len(rates), <Py_ssize_t>RATES_PER_LIMIT)
    for i in range(peek.size):
        prepare(&peek.charges[i], record, <Rate?>rates[i], key, cost, LOCAL, True)
        if (<Rate>rates[i]).calendar is not None:
            enter_window(&peek.charges[i])
    if has_ban:
        prepare_ban(&peek.charges[peek.size], record, key)
        peek.size, peek.has_ban = peek.size + 1, True
    look_all(&record.host.table, peek.attachment.clock, peek.charges, peek.size)
    return peek


def address_key(Request request not None):
    """What stands for "ip" in a key, and for a missing value."""
    request.locate()
    return network_of(request)


def keys_of(Permit permit not None):
    """Return the request's keys by rule: one, or two if a query field or a cookie is repeated.

    Each is its values, with None for the address, and whether `per_key` names it.
    """
    cdef AppliedRule applied = permit.applied_rules
    cdef CompiledRule rule
    cdef dict found = {}
    cdef list keys
    while applied is not None:
        rule = applied.rule
        keys = found.setdefault(rule.record.name, [])
        if not keys or applied.listed_key.is_last:  # a preflight has several entries of one key
            keys.append((
                key_values(rule.key, permit.request, applied.listed_key),
                rule.per_key is not None
                and rates_of(rule.per_key, applied.listed_key.digest) is not None,
            ))
        applied = applied.next
    return found


def peek_at_request(Gate gate not None, Request request not None):
    """Return (name, keys, peeks) for each rule that applies, or None if the request is exempt."""
    cdef CompiledRule rule
    cdef Permit permit
    cdef AppliedRule applied
    cdef Charge* charge
    cdef Match match
    refresh(gate.attachment)
    if gate.exempts(request):
        return None
    found = []
    for match in gate.rules.matches(request):
        rule = <CompiledRule>gate.rules.rules[match.rule]
        permit = gate.new_permit(request)
        apply_rule(rule, match, permit, request.is_preflight() and rule.methods is None)
        peeks, applied = [], permit.applied_rules
        while applied is not None:
            charge = permit.charges + applied.first
            if applied.last > applied.first and (rule.shadow or not charge.shadow):
                peeks.append(peek_at_key(rule.record, applied.rates, charge.key ^ charge.window,
                                         applied.has_ban, charge.cost))
            applied = applied.next
        found.append((rule.record.name, keys_of(permit)[rule.record.name], peeks))
    return found
