"""Gathers the host's unsent debits into script calls."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.clock cimport SECOND, read_clock
from ..ratelimit.bucket cimport BAN, CALENDAR
from ..ratelimit.charges cimport LOCAL, Charge, prepare
from ..ratelimit.rate cimport Calendar, Rate, ban_rate
from ..ratelimit.store cimport DEBIT
from ..shm.host cimport Attachment
from ..shm.layout cimport DEBIT_SETS, DEBIT_WAYS, RECORDS, Debit, Extension
from ..shm.records cimport Record, name_at
from .debits cimport (
    BACKLOG, PROMPT, Claim, Kind, claim_listed, has_marked_set, is_listed, mark_set,
    take_marked_set,
)
from .script_call cimport ScriptCall, empty_script_call

cdef enum:
    BATCH = 256  # keys: about a millisecond of Redis's time, in which it serves nobody else

cdef uint64_t CACHE_LIFE = 60 * SECOND
cdef Calendar ANY_CALENDAR = Calendar(None)  # a debit's key already names its window


@cython.final
cdef class Batches:
    """Reads the debits of every worker, so it rebuilds their records and rates from host memory."""

    cdef Attachment attachment
    cdef size_t[2] cursors  # the next set, by kind, so that every debit gets its turn
    cdef dict records, rates
    cdef uint64_t cached_at
    cdef Record record  # the last used
    cdef Rate rate

    def __init__(self, Attachment attachment not None):
        self.attachment = attachment
        self.records, self.rates = {}, {}

    def __bool__(self):
        """Whether the host may have unsent debits."""
        cdef Extension* extension = self.attachment.host.extension
        return has_marked_set(extension, PROMPT) or has_marked_set(extension, BACKLOG)

    def take(self, *, bint backlog):
        """Yield calls that carry debits of one kind. It visits each debit at most once."""
        cdef Kind kind = BACKLOG if backlog else PROMPT
        cdef Extension* extension = self.attachment.host.extension
        cdef size_t number, index, end, start = self.cursors[<int>kind], left = DEBIT_SETS
        cdef ScriptCall script_call = None
        if read_clock(NULL) - self.cached_at > CACHE_LIFE:  # a held record cannot be retired
            self.records, self.rates, self.cached_at = {}, {}, read_clock(NULL)
            self.record = None
        while left:
            end = min(start + left, <size_t>DEBIT_SETS)
            number = take_marked_set(extension, kind, start, end)
            left -= min(number + 1, end) - start
            start = self.cursors[<int>kind] = min(number + 1, end) % DEBIT_SETS
            if number == end:
                continue
            if script_call is None:
                script_call = empty_script_call(DEBIT, BATCH, read_clock(self.attachment.clock), 1)
            for index in range(number * DEBIT_WAYS, (number + 1) * DEBIT_WAYS):
                if is_listed(extension, index, kind):
                    self._claim(script_call, index, extension.debits[index])
            if script_call.size > BATCH - DEBIT_WAYS:
                yield script_call
                script_call = None
        if script_call is not None and script_call.size:
            yield script_call

    cdef int _claim(self, ScriptCall script_call, size_t index, Debit debit) except -1:
        cdef Record record = self._record_at(debit.record)
        cdef Rate rate = self._rate_of(&debit)
        cdef Charge charge
        cdef Extension* extension = self.attachment.host.extension
        cdef Claim claim
        cdef size_t i
        if record is None or rate is None:
            claim_listed(self.attachment, index, NULL)
            return 0
        prepare(&charge, record, rate, debit.key, 1, LOCAL, False)
        charge.ends = debit.refilled_at
        # The script reads all keys first, so a bucket with two cells needs two calls.
        for i in range(max(<Py_ssize_t>script_call.size - DEBIT_WAYS, 0), script_call.size):
            if script_call.parts[i].charge.digest == charge.digest:
                mark_set(extension, index, extension.debit_cells[index].head)
                return 0
        claim = claim_listed(self.attachment, index, &charge)
        return script_call.append(&charge, claim) if claim.ticks else 0

    cdef Record _record_at(self, size_t index):
        cdef Record record = self.record
        if index >= RECORDS:
            return None
        if record is None or record.digest != self.attachment.host.memory.names[index]:
            record = self.records.get(self.attachment.host.memory.names[index])
        for kind in ("rule", "limiter") if record is None else ():
            name = name_at(self.attachment.host, index, kind)
            if name is not None:
                record = Record(self.attachment, kind, name)
                self.records[record.digest] = record
        self.record = record
        return record

    cdef Rate _rate_of(self, const Debit* debit):
        cdef Rate rate = self.rate
        cdef Calendar calendar = ANY_CALENDAR if debit.kind == CALENDAR else None
        cdef tuple setting
        if debit.kind == BAN:
            return ban_rate()
        if (rate is not None and rate.count == debit.count and rate.shape.period == debit.period
                and rate.shape.burst == debit.burst and rate.shape.kind == debit.kind):
            return rate
        setting = debit.count, debit.period, debit.burst, b"", calendar
        rate = self.rates.get(setting)
        if rate is None and debit.count and debit.period and debit.burst:
            try:
                rate = self.rates[setting] = Rate(*setting)
            except (ValueError, ArithmeticError):  # half written, or junk
                return None
        self.rate = rate
        return rate
