"""Reads a key's buckets for the command, as the gate would find them. Nothing is charged."""

cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.bucket cimport tokens_left
from ..ratelimit.charges cimport LOCAL, Charge, look_all, overwrite, prepare, until_full
from .applied cimport AppliedRule
from ..base.clock cimport as_seconds
from .gate cimport Gate
from ..shm.host cimport Attachment, refresh
from ..http.keys cimport KeyHashes, hash_key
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
    cdef Charge[RATES_PER_LIMIT] charges
    cdef size_t size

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

    def buckets(self):
        return [
            {
                "limit": (<Rate>self.rates[i]).count,
                "period": self.charges[i].shape.period / 1e9,
                "burst": self.charges[i].shape.burst,
                "remaining": tokens_left(self.charges[i].shape, self.charges[i].debt),
                "retry_after": as_seconds(self.charges[i].delay),
                "reset_after": until_full(&self.charges[i]) / 1e9,
            }
            for i in range(self.size)
        ]


cdef Peek _peek(Record record, tuple rates, uint64_t key, double cost):
    cdef Peek peek = Peek.__new__(Peek)
    cdef size_t i
    peek.record, peek.attachment, peek.rates = record, record.attachment, rates
    peek.size = min(len(rates), <Py_ssize_t>RATES_PER_LIMIT)
    for i in range(peek.size):
        prepare(&peek.charges[i], record, <Rate?>rates[i], key, cost, LOCAL, True)
    look_all(&record.host.table, peek.attachment.clock, peek.charges, peek.size)
    return peek


def peek_at_key(Record record not None, tuple rates, tuple parts, Request request not None):
    """Peek at one key's buckets. Each of `parts` must be an address, global or a callable."""
    cdef KeyHashes key
    key.first = key.last = record.seed
    hash_key(&record.attachment.secret, parts, request, None, &key)
    return _peek(record, rates, key.first, 1)


def peek_at_request(Gate gate not None, Request request not None):
    """Return (name, path parameters, peeks) for each rule that applies, or None if it is exempt."""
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
        gate.apply(rule, match, permit, request.is_preflight() and rule.methods is None)
        peeks, applied = [], permit.applied_rules
        while applied is not None:
            charge = permit.charges + applied.first
            if applied.last > applied.first and (rule.shadow or not charge.shadow):
                peeks.append(_peek(rule.record, applied.rates, charge.key, charge.cost))
            applied = applied.next
        params = {} if match.pattern is None else {
            name: match.param(name) for name in match.pattern.params
        }
        found.append((rule.record.name, params, peeks))
    return found
