"""Reads the host's counters and breaker states, summed over all workers. It changes nothing."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load, load_pair
from ..shm.entry cimport span_of
from ..base.clock cimport MILLISECOND, read_clock
from ..shm.host cimport Attachment, Host
from ..shm.layout cimport (
    BANS, CLOSED, COUNTERS, ERRORS, FAILED, FLAGS_MASK, FORCED, OPEN, RECORDS, REFUSED,
    REFUSED_BY_VIEW,
    REFUSED_ELSEWHERE, SERVED, SHADOWED, SHED, SLOT_CELLS, STATE_MASK, STRIPES, TRANSITIONS, VOTING,
    WAS_ABANDONED, WAS_BLOCKED, WAS_EXEMPT, WAS_REFUSED, WAS_REFUSED_BY_VIEW, WAS_SERVED, WAS_SHED,
    WAYS, WORKER_ID_MASK, Circuit,
)
from ..shm.records cimport name_at, name_digest
from ..shm.slots cimport adaptive_slots_of, queue_of, slots_in_use
from ..shm.table cimport count_entries
from ..breaker.voting cimport STAY, Fleet, next_state, read_fleet
from ..breaker.window cimport HISTORY_MS

from ..base.refusals import CAUSES

cdef dict OUTCOMES = {
    "served": WAS_SERVED, "refused": WAS_REFUSED, "shed": WAS_SHED, "exempt": WAS_EXEMPT,
    "refused_by_view": WAS_REFUSED_BY_VIEW, "abandoned": WAS_ABANDONED,
}
cdef dict OTHER_COUNTERS = {
    "shed": SHED, "refused_elsewhere": REFUSED_ELSEWHERE, "refused_by_view": REFUSED_BY_VIEW,
    "errors": ERRORS, "bans": BANS,
}


def count_requests(Host host not None):
    return {
        name: sum([load(&host.memory.requests[i][<size_t>ending]) for i in range(STRIPES)])
        for name, ending in OUTCOMES.items()
    }


def count_blocked(Host host not None):
    """How many of the refused requests were from blocked addresses."""
    return sum([load(&host.memory.requests[i][<size_t>WAS_BLOCKED]) for i in range(STRIPES)])


def count_keys(Attachment attachment not None):
    cdef uint64_t now = read_clock(attachment.clock), found
    with nogil:
        found = count_entries(&attachment.host.table, now)
    return found


def is_at_rest(Host host not None, uint64_t now):
    """Whether every bucket is full, and no breaker is open or remembers a failure."""
    cdef Circuit* circuit
    cdef Pair* entry
    cdef size_t i, way
    for i in range(RECORDS):
        circuit = &host.memory.circuits[i]
        if circuit.state.tail > now or (
                circuit.history.last_failure
                and circuit.history.last_failure + HISTORY_MS > now // MILLISECOND):
            return False
    for i in range(2 * host.table.half):
        for way in range(WAYS):
            entry = &host.table.sets[i].entries[way]
            if span_of(entry.head) != 0 and entry.tail > now:
                return False
    return True


def find_records(Host host not None, str kind not None, known):
    """Return views by name: first the `known` names in order, then any that a worker's code uses.
    """
    cdef RecordView view
    cdef size_t index
    found = dict.fromkeys(known)
    for index in range(RECORDS):
        name = name_at(host, index, kind) if host.memory.names[index] else None
        if name is not None and found.get(name) is None:
            view = RecordView.__new__(RecordView)
            view.host, view.index, view.digest = host, index, name_digest(host, kind, name)
            if name in found or host.memory.reported[index] == view.digest:
                found[name] = view
    return {name: each for name, each in found.items() if each is not None}


@cython.final
cdef class RecordView:
    """A read-only view of a record. Unlike a `Record`, it never allocates or evicts one."""

    cdef Host host
    cdef size_t index
    cdef uint64_t digest

    cdef uint64_t _tally(self, size_t which) noexcept:
        return load(&self.host.memory.tallies[self.index][which])

    def counts(self):
        """Return the served, refused, shadowed and failed counts."""
        cdef uint64_t[<int>COUNTERS] totals
        cdef size_t stripe, counter
        for counter in range(<int>COUNTERS):
            totals[counter] = 0
            for stripe in range(STRIPES):
                totals[counter] += load(&self.host.memory.counters[stripe][self.index][counter])
        return (totals[<int>SERVED], totals[<int>REFUSED], totals[<int>SHADOWED],
                totals[<int>FAILED])

    def causes(self):
        return {cause: self._tally(number) for number, cause in enumerate(CAUSES)}

    def besides(self):
        """Count a rule's requests that something else rejected, its errors and its bans."""
        return {name: self._tally(which) for name, which in OTHER_COUNTERS.items()}

    def transitions(self):
        return [self._tally(TRANSITIONS + state) for state in range(3)]

    def slots(self, bint is_auto=False):
        """Return the slots in use and the waiting requests. With "auto", sum over the workers."""
        cdef uint64_t in_use = slots_in_use(self.host, self.digest), worker_id
        cdef size_t i
        if is_auto:
            for worker_id in {self.host.memory.slots[i] & WORKER_ID_MASK
                              for i in range(SLOT_CELLS)}:
                in_use += slots_in_use(self.host, adaptive_slots_of(self.digest, worker_id))
        return in_use, slots_in_use(self.host, queue_of(self.digest))

    def breaker(self, uint64_t now, uint64_t quorum, forced):
        """Return the state that the next call would see, its reason, the probe time and the votes.

        The probe time is 0 if none is due. No transition is made, since only a worker can report
        one.
        """
        cdef Circuit* circuit = &self.host.memory.circuits[self.index]
        cdef Pair seen = load_pair(&circuit.state)
        cdef uint64_t flags = seen.head & FLAGS_MASK, after
        cdef uint64_t override = 0 if forced is None else FORCED | (
            OPEN if forced == "open" else CLOSED)
        cdef Fleet fleet = read_fleet(self.host.memory, circuit, quorum)
        after = next_state(flags, seen.tail <= now, fleet, override)
        if after != STAY:
            flags, seen.tail = after, 0
        if flags & FORCED or flags == CLOSED:
            why = "forced" if flags else None
        else:  # a follower whose probe has failed has no vote, but has evidence of its own
            why = "failures" if flags & VOTING or flags == OPEN else "following"
        return flags & STATE_MASK, why, seen.tail, fleet.votes
