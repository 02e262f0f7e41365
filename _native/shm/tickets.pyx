"""Lists the waiters of the host's semaphores in order of arrival, and with Redis their holders too.

Slot cells only count. A *ticket* says who waits or holds, so that any worker can tell whose turn it
is, and can speak to Redis for all of the host. Each is one cell of `Extension.tickets`:

    head  number:43 granted:1 worker id:20        tail  key:48 record:16

Redis is always sent a *snapshot* of all of a semaphore's tickets, and keeps the latest from each
host. So a call that is lost, late or repeated leaves nothing that the next does not put right.
"""

cimport cython

from ..base.atomics cimport add, load, load_pair, load_relaxed, store, swap, swap_pair
from ..base.clock cimport NEVER, read_clock
from .host cimport own_worker_id
from .layout cimport RECORDS, TICKETS, WORKER_ID_MASK, raise_to
from .records cimport name_at
from ..base.siphash cimport rehash


cdef enum:
    GRANTED = WORKER_ID_MASK + 1
    NUMBER_SHIFT = 21
    CELL_BITS = 16  # in a snapshot, a ticket's id is  number:48 cell:16
    ID_DIGITS = 16
    ENTRY_DIGITS = ID_DIGITS + 12  # and its key's follow
    NO_TICKETS = 1  # their digest

cdef uint64_t LAST_VERSION = 1ULL << 52  # Lua's numbers are doubles


cdef inline size_t _reach(Host host) noexcept:
    return min(load(&host.extension.ticket_reach), <uint64_t>TICKETS)


cdef inline uint64_t _id(uint64_t head, size_t cell) noexcept:
    return head >> NUMBER_SHIFT << CELL_BITS | cell


cdef bint _read(Host host, size_t cell, size_t index, Pair* seen) noexcept:
    """Whether a cell has a live worker's ticket for this record. A dead worker's is cleared."""
    cdef Pair* ticket = &host.extension.tickets[cell]
    if load(&ticket.head) == 0 or load_relaxed(&ticket.tail) % RECORDS != index:
        return False
    seen[0] = load_pair(ticket)
    if seen.head and not host.is_alive(seen.head & WORKER_ID_MASK):
        swap_pair(ticket, seen[0], 0, 0)
        return False
    return seen.head != 0 and seen.tail % RECORDS == index


cdef bint is_granted(const Ticket* ticket) noexcept:
    """A ticket that has been cleared under its owner, as between tests, holds nobody back."""
    return load(&ticket.cell.head) != ticket.head


cdef void grant(const Ticket* ticket) noexcept:
    cdef Pair seen = load_pair(ticket.cell)
    if seen.head == ticket.head:
        swap_pair(ticket.cell, seen, seen.head | GRANTED, seen.tail)


cdef bint return_ticket(Host host, Ticket* ticket) noexcept:
    """False if there is none, or if it is the parent's in a forked child."""
    cdef Pair* cell = ticket.cell
    cdef Pair seen
    ticket.cell = NULL
    if cell == NULL or ticket.head & WORKER_ID_MASK != host.mapping.worker_id:
        return False
    seen = load_pair(cell)
    while seen.head | GRANTED == ticket.head | GRANTED and not swap_pair(cell, seen, 0, 0):
        seen = load_pair(cell)
    return True


cdef Tickets tickets_of(Host host, size_t index):
    cdef Tickets tickets = Tickets.__new__(Tickets)
    tickets.host, tickets.index = host, index
    return tickets


def in_use(Host host not None):
    """The `Tickets` of each semaphore that has some, or of which Redis may still have some."""
    cdef SemaphoreState* state
    cdef size_t i
    if _reach(host) == 0:
        return []
    found = {host.extension.tickets[i].tail % RECORDS
             for i in range(_reach(host)) if host.extension.tickets[i].head}
    for i in range(RECORDS):
        state = &host.extension.semaphores[i]
        if state.sent.tail > NO_TICKETS or state.answered < state.sent.head:
            found.add(i)
    return [tickets_of(host, i) for i in found]


@cython.final
cdef class Tickets:
    """One semaphore's tickets on this host. A worker needs no semaphore of its own to read them."""

    cdef SemaphoreState* state(self) noexcept:
        return &self.host.extension.semaphores[self.index]

    cdef bint issue(self, uint64_t key, Ticket* ticket) noexcept:
        """Join the end of the queue. False if the host has no room."""
        cdef Pair seen
        cdef Pair* cell
        cdef size_t i
        ticket.head = own_worker_id(self.host)
        ticket.head |= add(&self.host.extension.last_ticket, 1) << NUMBER_SHIFT
        for attempt in range(2):
            if attempt:
                self.host.reap_slots()
            for i in range(TICKETS):
                cell = &self.host.extension.tickets[i]
                if load_relaxed(&cell.head) == 0:
                    raise_to(&self.host.extension.ticket_reach, i + 1)
                    seen.head, seen.tail = 0, load(&cell.tail)
                    if swap_pair(cell, seen, ticket.head, key << KEY_SHIFT | self.index):
                        ticket.cell = cell
                        return True
        return False

    cdef list queue(self):
        """The head and the key of each waiter's ticket, in order of arrival."""
        cdef Pair seen
        cdef size_t cell
        return sorted([
            (seen.head, seen.tail >> KEY_SHIFT) for cell in range(_reach(self.host))
            if _read(self.host, cell, self.index, &seen) and not seen.head & GRANTED
        ])

    cdef uint64_t _digest(self, list held, list waiting) except 0:
        """A hash of which tickets there are. Each one's entry is added to its list, if given."""
        cdef uint64_t digest = 0
        cdef Pair seen
        cdef size_t cell
        for cell in range(_reach(self.host)):
            if _read(self.host, cell, self.index, &seen):
                digest += rehash(seen.head >> NUMBER_SHIFT, cell)
                if held is not None:
                    (held if seen.head & GRANTED else waiting).append(
                        b"%016x%012x" % (_id(seen.head, cell), seen.tail >> KEY_SHIFT))
        return digest | NO_TICKETS

    @property
    def name(self):
        """None if the record has passed to something else."""
        return name_at(self.host, self.index, "semaphore")

    @property
    def waiters(self):
        return len(self.queue())

    @property
    def limits(self):
        """The limit and the limit per key, each -1 where there is none."""
        cdef uint64_t limit = load(&self.state().limit), per_key = load(&self.state().per_key)
        return (-1 if limit == NEVER else <object>limit,
                -1 if per_key == NEVER else <object>per_key)

    @property
    def answered(self):
        """The version of the latest snapshot that Redis has answered."""
        return load(&self.state().answered)

    @property
    def hosts(self):
        """The hosts that there were when Redis last knew of every holder."""
        return min(load(&self.state().hosts), <uint64_t>1_000_000)

    @hosts.setter
    def hosts(self, uint64_t count):
        store(&self.state().hosts, count)

    def take_turn(self, uint64_t poll, uint64_t renewal):
        """Whether the caller is the one worker to send a snapshot now.

        One is due after `poll` nanoseconds if there are waiters or a change, and after `renewal`
        if there are holders or the last one had no answer.
        """
        cdef SemaphoreState* state = self.state()
        cdef uint64_t sent_at = load(&state.sent_at), now = read_clock(NULL), digest
        cdef Pair sent = load_pair(&state.sent)
        if now - sent_at < poll:
            return False
        digest = self._digest(None, None)
        is_unsettled = digest != NO_TICKETS or load(&state.answered) < sent.head
        is_due = (digest != sent.tail | NO_TICKETS or is_unsettled and now - sent_at >= renewal
                  or self.waiters)
        return bool(is_due) and swap(&state.sent_at, sent_at, now)

    def snapshot(self, bint is_sent):
        """Return a version, and the entries of the holders and of the waiters, in hex.

        Each is read wholly after the one of the version before, so none undoes a later one's news.
        One that is not sent does not put off the other workers' turn.
        """
        cdef SemaphoreState* state = self.state()
        cdef uint64_t version, digest, now
        cdef Pair seen
        while True:
            seen, held, waiting = load_pair(&state.sent), [], []
            digest, now = self._digest(held, waiting), read_clock(NULL)
            # From the clock, so that it still rises if the semaphore gets another record.
            version = max(seen.head + 1 if seen.head < LAST_VERSION else 0, now // 1000)
            if load(&state.answered) > seen.head and load(&state.sent.head) == seen.head:
                store(&state.answered, 0)  # it is junk
            if swap_pair(&state.sent, seen, version, digest):
                if is_sent:
                    store(&state.sent_at, now)
                return version, b"".join(held), b"".join(sorted(waiting))

    def answer(self, uint64_t version, bytes held not None, uint64_t in_use, uint64_t waiting):
        """Apply Redis's reply: this host's holders, and the fleet's counts."""
        cdef SemaphoreState* state = self.state()
        cdef Ticket ticket
        cdef uint64_t given
        cdef Py_ssize_t at
        for at in range(0, len(held), <int>ENTRY_DIGITS):
            given = int(held[at:at + ID_DIGITS], 16)
            ticket.cell = &self.host.extension.tickets[given % TICKETS]
            ticket.head = load(&ticket.cell.head)
            if _id(ticket.head, given % TICKETS) == given and not ticket.head & GRANTED:
                grant(&ticket)
        if version > load(&state.answered):
            store(&state.in_use, in_use)
            store(&state.waiting, waiting)
            store(&state.answered_at, read_clock(NULL))
        raise_to(&state.answered, version)  # last: a waiter that sees it must see its grant
