"""Tells heavy clients, newcomers and regular clients apart, in a table of fixed size for the host.

A client gets an entry when it is first served, so invented keys that are shed take no room. All
counts are halved every 4 s. Any worker changes an entry, by one swap. One that is killed leaves its
requests counted as running, so that count is dropped after a minute at most.
"""

cimport cython
from libc.string cimport memset

from ..base.atomics cimport load_relaxed, swap_pair
from ..base.clock cimport MILLISECOND
from ..shm.layout cimport CLIENT_SETS, CLIENT_WAYS
from .demand cimport HEAVY, NEWCOMER, REGULAR


cdef enum:
    HALVING = 12  # every 2**12 milliseconds
    PERIOD = 15  # requests that have run for two periods of 2**15 milliseconds are not counted
    REQUEST = 16  # in `served`
    RECENT = REQUEST // 4  # what is left of one request after 8 to 12 s
    IS_REPEAT = 1
    HOLDS_LOOP = 2  # its latest request held an event loop for longer than `max_wait`
    FLAGS = 3
    FLOOD = 4  # requests shed
    ACTIVE = 20  # requests
    BUSY = 1000  # milliseconds, of the 4 to 8 s that the counts cover
    FEW = 8  # requests
    TOTALS_LAST = 250  # milliseconds

cdef enum Event:
    SHED
    BEGIN
    END
    END_AFTER_HOLDING

cdef union Entry:
    Pair pair
    Client client


cdef inline Pair _read(const Pair* entry) noexcept:
    """The halves may not match. A swap then fails, and a reader misjudges one request."""
    return Pair(load_relaxed(&entry.head), load_relaxed(&entry.tail))


cdef inline uint32_t _boundaries(uint32_t since, uint32_t span, int bits) noexcept:
    """How many multiples of 2**bits lie in a span of time."""
    return ((since & ((1U << bits) - 1)) + span) >> bits


cdef inline void _age(Client* client, uint32_t now) noexcept:
    cdef uint32_t span = now - client.updated, halvings, periods
    # `now` may be behind the entry: it is a request's arrival, and its callables have run since.
    if (client.updated - now) >> (PERIOD + 1) == 0:
        return
    if span >> (PERIOD + 1):
        memset(client, 0, sizeof(Client))
    else:
        halvings = _boundaries(client.updated, span, HALVING)
        periods = _boundaries(client.updated, span, PERIOD)
        client.used += span * (client.running + client.running_before)
        client.shed >>= halvings
        if client.served > REQUEST or client.shed < FLOOD:  # keep the cost of a flood's request
            client.used >>= halvings
            client.served >>= halvings
        elif periods:  # only a request that is served can show that the client has changed
            client.shed = FLOOD - 1
        if periods:
            client.running_before = client.running if periods == 1 else 0
            client.running = 0
    client.updated = now


cdef inline uint32_t _weight(const Client* client) noexcept:
    """How much the entry is worth keeping. 0 for one that has expired."""
    return client.served + REQUEST * (client.running + client.running_before)


cdef inline void _record(Place* place, Event event, uint32_t now) noexcept:
    cdef Entry entry
    cdef Pair seen
    cdef Client* client = &entry.client
    cdef uint8_t* running
    for _ in range(100):
        entry.pair = seen = _read(place.entry)
        _age(client, now)
        if client.tag & ~FLAGS != place.tag or _weight(client) == 0:
            if event != BEGIN:
                return
            client[0] = Client(now, 0, place.tag, 0, 0, 0, 0)
        if event == SHED:
            client.shed += client.shed < 0xFFFF
        elif event == BEGIN:
            client.tag |= IS_REPEAT if client.served >= RECENT else 0
            client.served = min(client.served + REQUEST, 0xFFFF)
            client.running += client.running < 255
            place.began = client.updated
        else:
            periods = _boundaries(place.began, client.updated - place.began, PERIOD)
            running = &client.running_before if periods else &client.running
            running[0] -= running[0] > 0 and periods < 2
            client.tag = client.tag & ~HOLDS_LOOP | HOLDS_LOOP * (event == END_AFTER_HOLDING)
        if swap_pair(place.entry, seen, entry.pair.head, entry.pair.tail):
            return


cdef void note_shed(Place* place, uint64_t now) noexcept:
    _record(place, SHED, now // MILLISECOND)


cdef void note_begin(Place* place, uint64_t now) noexcept:
    _record(place, BEGIN, now // MILLISECOND)


cdef void note_end(Place* place, bint held_loop, uint64_t now) noexcept:
    _record(place, END_AFTER_HOLDING if held_loop else END, now // MILLISECOND)


cdef bint holds_loop(const Place* place) noexcept:
    return place.client.tag & HOLDS_LOOP


@cython.final
cdef class Clients:
    """One process's view of the table, with totals that it adds up when a client may be heavy."""

    def __init__(self, Host host not None):
        self.host = host

    cdef void find(self, Place* place, uint64_t key, uint64_t now) noexcept:
        """Find the client's entry, or else the one that it would replace."""
        cdef Pair* ways = self.host.extension.clients[(key >> 16) % CLIENT_SETS]
        cdef Entry entry
        cdef uint32_t least = 0xFFFFFFFF
        cdef size_t way
        place.tag = key & 0xFFFF & ~FLAGS
        for way in range(CLIENT_WAYS):
            entry.pair = _read(&ways[way])
            _age(&entry.client, now // MILLISECOND)
            if entry.client.tag & ~FLAGS == place.tag and _weight(&entry.client):
                place.entry, place.client = &ways[way], entry.client
                return
            if _weight(&entry.client) < least:
                place.entry, least = &ways[way], _weight(&entry.client)

    cdef Standing standing(self, const Place* place, uint64_t max_wait, uint64_t now) noexcept:
        """A client is heavy if it asks for 1.5 times what the other repeat clients use on average.

        To that is added the time of a few of their requests, by which equal clients differ.
        What it asks for includes what was shed. Otherwise a flood that is being shed well would
        soon look modest.
        """
        cdef const Client* client = &place.client
        cdef Totals* totals = &self.totals
        cdef double requests = client.served + REQUEST * client.shed
        cdef double asked = client.used * requests / max(client.served, 1)
        cdef double others, repeats, margin
        if _weight(client) == 0:
            return NEWCOMER
        if requests < FEW * REQUEST and asked * MILLISECOND < max_wait:
            return REGULAR
        self.add_up(now // MILLISECOND)
        others = totals.served - client.served
        if others < RECENT:
            return REGULAR
        margin = FEW * REQUEST * max(totals.used - client.used, 1) / others
        repeats = totals.repeats - (client.tag & IS_REPEAT)
        others = max(totals.repeat_used - client.used * (client.tag & IS_REPEAT), 0)
        return HEAVY if asked > margin + 1.5 * others / max(repeats, 1) else REGULAR

    cdef bint is_slow(self, const Place* place, uint64_t max_wait) noexcept:
        """Whether a heavy client's average request outlasts `max_wait`, while others are active.

        Probes are not enough: behind a proxy that is not trusted, all real users are one client.
        """
        cdef const Client* client = &place.client
        return (<double>client.used * MILLISECOND * REQUEST > <double>max_wait * client.served
                and ((self.totals.used - client.used) * MILLISECOND >= max_wait
                     or self.totals.served - client.served >= ACTIVE * REQUEST))

    cdef bint may_run_another(self, const Place* place, uint64_t workers) noexcept:
        """Whether a slow client is within its half of the workers.

        One that keeps asking for more gets less than half, since others that fill the rest would
        queue without end. Of a lone worker that others keep busy, it gets two requests a minute.
        """
        cdef uint64_t running = place.client.running + place.client.running_before
        if place.client.shed < FLOOD:
            return running < max(workers // 2, 1)
        if workers <= 1 and self.totals.used - place.client.used >= BUSY:
            return False
        return running < max((max(workers, 1) - 1) // 2, 1)

    cdef void add_up(self, uint32_t now) noexcept:
        cdef Pair* entries = self.host.extension.clients[0]
        cdef Totals* totals = &self.totals
        cdef Entry entry
        cdef size_t i
        if (self.has_totals and now - totals.at < TOTALS_LAST
                and not _boundaries(totals.at, now - totals.at, HALVING)):
            return
        totals[0], self.has_totals = Totals(now, 0, 0, 0, 0), True
        for i in range(<size_t>CLIENT_SETS * CLIENT_WAYS):
            entry.pair = entries[i]
            if entry.pair.tail == 0:
                continue
            _age(&entry.client, now)
            if _weight(&entry.client) >= RECENT:
                totals.used += entry.client.used
                totals.served += entry.client.served
                if entry.client.tag & IS_REPEAT:
                    totals.repeat_used += entry.client.used
                    totals.repeats += 1
