"""The extra buckets of adaptive rules: their own rates, scaled down while the host is loaded."""

cimport cython

from ..base.atomics cimport load, store
from ..ratelimit.bucket cimport ROLLING, Shape, price_of
from ..ratelimit.charges cimport SCALED_SALT, longest_delay, take_all, undo_all
from ..base.clock cimport NEVER
from ..shm.entry cimport LONGEST_WAIT, encode_span
from ..shm.host cimport Host
from ..ratelimit.rate cimport Rate
from ..base.siphash cimport rehash


cdef enum:
    FULL_SCALE = 1000000


cdef inline double _share(const uint64_t* millionths) noexcept:
    return min(load(millionths), <uint64_t>FULL_SCALE) / <double>FULL_SCALE


def read_load(Host host not None):
    """The scale of capacity and of refill, and the latest CPU and memory readings."""
    cdef bint scaled = is_scaled(host.memory)
    return (
        _share(&host.memory.load.capacity) if scaled else 1.0,
        _share(&host.memory.load.refill) if scaled else 1.0,
        _share(&host.memory.load.cpu),
        _share(&host.memory.load.memory),
    )


def write_load(Host host not None, double capacity, double refill, double cpu, double memory):
    store(&host.memory.load.capacity, <uint64_t>(capacity * FULL_SCALE + 0.5))
    store(&host.memory.load.refill, <uint64_t>(refill * FULL_SCALE + 0.5))
    store(&host.memory.load.cpu, <uint64_t>(cpu * FULL_SCALE + 0.5))
    store(&host.memory.load.memory, <uint64_t>(memory * FULL_SCALE + 0.5))
    store(&host.memory.load.scaled_until, read_clock(NULL) + 10 * SECOND if refill < 1 else 0)


cdef void _scale(Charge* charge, double capacity, double refill) noexcept:
    cdef Shape* shape = &charge.share
    shape[0] = (<Rate>charge.rate).shape
    # However small it gets, it holds one request; and its debt fits in 64 bits.
    shape.burst = max(<uint64_t>(shape.burst * capacity + 1e-6), <uint64_t>(charge.cost + 0.999), 1)
    shape.token = <uint64_t>min(shape.token / max(refill, 1e-9), 4e18 / shape.burst)
    shape.capacity = shape.token * shape.burst
    shape.deepest = shape.capacity // shape.ticks_per_ns + LONGEST_WAIT + 1
    shape.span = encode_span(shape.capacity // shape.ticks_per_ns)
    shape.interval = 0
    charge.shape = shape
    charge.price = price_of(shape, charge.cost)


@cython.final
cdef class ScaledBuckets:
    """One request's charges to the scaled buckets of one rule. They never leave the host."""

    cdef uint64_t take(
        self, Attachment attachment, const Charge* charges, size_t count, bint shared
    ) noexcept:
        """Return 0, or the nanoseconds until it could. A `shared` rate is split among the hosts."""
        cdef Memory* memory = attachment.host.memory
        cdef uint64_t hosts = 1
        cdef Charge* charge
        cdef size_t i
        if shared and attachment.prefix is not None:
            hosts = max(hosts, memory.redis.hosts)
        self.attachment = attachment
        for i in range(min(count, <size_t>RATES_PER_LIMIT)):
            if charges[i].price == NEVER or charges[i].shape.kind != ROLLING:  # the client's 429
                continue
            charge = &self.charges[self.size]
            charge[0] = charges[i]
            charge.digest = rehash(charge.digest, SCALED_SALT)
            _scale(
                charge, _share(&memory.load.capacity) / hosts, _share(&memory.load.refill) / hosts)
            self.size += 1
        if take_all(&attachment.host.table, attachment.clock, self.charges, self.size):
            return 0
        return longest_delay(self.charges, self.size)

    cdef void undo(self) noexcept:
        undo_all(&self.attachment.host.table, self.attachment.clock, self.charges, self.size)
