"""The limit of `concurrency="auto"`: how many of a rule's requests one process may have in flight.

There is none until the estimator finds a queue. Then each rank has its own, from its allowed wait.

All that processes share is one word of the rule's record: the peak throughput and the baseline,
without which a new process could not tell a surge. Any process overwrites it, in one store.
"""

cimport cython
from libc.string cimport memset

from ..base.atomics cimport load, store
from ..base.clock cimport NEVER, SECOND
from ..shm.records cimport index_of
from .demand cimport allowed_wait, decay, note_request
from .flights cimport forget_flights
from .queue_estimator cimport Estimate

cdef double DEFAULT_MAX_WAIT = 0.25
cdef uint64_t MOST = 0xFFFFFFFFULL  # of each half of the shared word


@cython.final
cdef class AdaptiveLimit:
    """A `limit` of 0 is none. `max_wait` is in nanoseconds, and `baseline` in seconds."""

    def __init__(self, Record record not None, pool_waiting):
        self.record = record
        self.estimator = QueueEstimator(DEFAULT_MAX_WAIT, pool_waiting, is_strict=False)

    @property
    def limit(self):
        return self.limit_of(self.rank)

    @property
    def baseline(self):
        return self.estimator.known.baseline

    @property
    def max_wait(self):
        return round(self.estimator.max_wait * 1e9)

    @max_wait.setter
    def max_wait(self, uint64_t max_wait):
        self.estimator.max_wait = max_wait / 1e9 if max_wait else DEFAULT_MAX_WAIT

    cpdef void refresh(self, uint64_t resets) noexcept:
        """Forget all but the requests in flight, if the host has been reset since the last call."""
        if resets != self.resets:
            self.resets = resets
            self.estimator.reset()
            memset(&self.demand, 0, sizeof(Demand))

    cdef uint64_t allowance(self, uint64_t owner, int rank, uint64_t now) noexcept:
        """How many may be in flight, for this rank, in the process that `owner` stands for."""
        cdef uint64_t counted
        if owner != self.owner:  # a fork does not inherit its parent's requests
            self.owner, self.in_flight = owner, 0
            forget_flights(&self.estimator.flights)
            if self.estimator.known.rounds == 0:
                self.recall()
        self.rank = rank
        decay(&self.demand, now, <uint64_t>(self.estimator.max_wait * 1e9))
        if self.estimator.known.throughput == 0:
            return NEVER
        counted = self.estimator.flights.counted
        return self.limit_of(rank) + max(self.in_flight, counted) - counted

    cdef void on_reject(self, int rank, uint64_t now) noexcept:
        """The limit has kept a request out."""
        note_request(&self.demand, rank, True)
        self.estimator.on_reject(now)

    cdef void begin(self, Flight* flight, int rank, uint64_t now) noexcept:
        note_request(&self.demand, rank, False)
        self.in_flight += 1
        self.estimator.begin(flight, now)

    cdef void end(self, Flight* flight, uint64_t now) noexcept:
        cdef Estimate* known = &self.estimator.known
        self.in_flight -= self.in_flight > 0
        self.estimator.end(flight, now)
        if known.rounds >= 4 and now > self.shared_at + SECOND:
            self.shared_at = now
            store(self.shared_word(),
                  <uint64_t>min(max(known.peak, known.throughput) * 1e3, MOST) << 32
                  | <uint64_t>min(known.baseline * 1e6, MOST))

    cdef uint64_t limit_of(self, int rank) noexcept:
        if self.estimator.known.throughput == 0:
            return 0
        return <uint64_t>min(self.estimator.limit(allowed_wait(&self.demand, rank)) + 0.5, 1e9)

    cdef uint64_t* shared_word(self) noexcept:
        return &self.record.host.memory.latencies[index_of(self.record)]

    cdef void recall(self) noexcept:
        cdef Estimate* known = &self.estimator.known
        cdef uint64_t word = load(self.shared_word())
        if word:
            known.peak, known.baseline, known.rounds = (word >> 32) / 1e3, (word & MOST) / 1e6, 4
