"""Watches an event loop for delay. A loop accepts connections at once, so its queue is its turns.

A ticker on the loop calls `tick`: every 10 ms while the loop keeps up, and in every turn while it
does not. A request has waited for at least the present turn, and at most the last `TURNS`. How many
it really takes depends on the server and on the middleware outside the guard, so that is learnt.
"""

cimport cython

from ..base.clock cimport MILLISECOND, SECOND, read_clock

cdef uint64_t PERIOD = 10 * MILLISECOND
cdef uint64_t SLOW_TURN = 3 * MILLISECOND  # timers are only good to a millisecond
cdef uint64_t STOP_AFTER = 10 * SECOND  # with no request, so that an idle process sleeps


@cython.final
cdef class LoopTurns:
    """`start(turns)` schedules the first tick, from any thread.

    `runs_in_order` is false if the server can start a request in the turn in which it arrives.
    """

    def __init__(self, start, bint runs_in_order, Attachment fake_clock=None):
        self.start = start
        self.runs_in_order = runs_in_order
        self.attachment = fake_clock
        if fake_clock is not None:
            self.clock = fake_clock.clock

    def tick(self):
        """Return the seconds until the next tick: 0 for the next turn, or None to stop."""
        cdef uint64_t now = read_clock(self.clock)
        cdef bint was_idle = self.quick_turns >= TURNS
        if self.has_stopped():  # the loop is being run again, and has a new ticker
            return None
        if now > self.due + SLOW_TURN:
            self.blocked += now - self.due
            self.quick_turns = 0
            if was_idle:
                self.busy_since, self.first_turns = self.due, 1
        elif not was_idle:
            self.quick_turns += 1
        if self.quick_turns < TURNS:
            self.turn = (self.turn + 1) % TURNS
            self.turns[self.turn] = self.due
            self.first_turns += self.first_turns > 0
            self.due = now
            return 0
        self.first_turns = 0
        self.cost *= 0.95  # requests that leave the loop idle are waiting for something else
        self.due = 0 if now > self.last_request + STOP_AFTER else now + PERIOD
        return PERIOD / 1e9 if self.due else None

    cdef bint has_stopped(self) except -1:
        """A loop that is run afresh for each request, as on AWS Lambda, is not a blocked one."""
        return self.run is not None and self.run() is None

    cdef uint64_t span_of(self, size_t turns, uint64_t now) noexcept:
        """The time since the start of that many turns ago, or since the loop was idle."""
        cdef size_t back = min(max(turns, 1), <size_t>TURNS) - 1
        cdef uint64_t start = self.turns[(self.turn + TURNS - back) % TURNS]
        return now - min(now, max(start, self.busy_since))

    cdef int measure(self, Signals* signals, uint64_t running, uint64_t now) except -1:
        """Add the loop's delays to the signals of a new request."""
        cdef uint64_t this_turn, last_turns, since_idle
        self.last_request = now
        if self.due == 0:
            self.due, self.quick_turns = now + PERIOD, TURNS
            self.start(self)
        since_idle = last_turns = this_turn = now - min(now, self.due)
        if self.quick_turns < TURNS:
            since_idle = now - min(now, self.busy_since)
            last_turns = self.span_of(TURNS, now)
            if self.first_turns:  # this request arrived during the first slow turn
                self.depth = max(self.first_turns - 1, (7 * self.depth + self.first_turns - 1) / 8)
                self.first_turns = 0
            # Halved, since it may have come at any time in the first of those turns.
            signals.likely = max(signals.likely, self.span_of(<size_t>(self.depth + 0.5), now) // 2)
        if self.runs_in_order or self.quick_turns < TURNS:
            signals.likely = max(signals.likely, this_turn)
        signals.uncounted = max(signals.uncounted, last_turns // 2)  # in case `depth` is too low
        signals.at_most += last_turns
        signals.since_empty += since_idle
        # Many requests can pass the gate in one turn, await something, and only then hold the loop.
        signals.on_loop = min(self.admitted_until - min(now, self.admitted_until),
                              <uint64_t>(running * self.cost))
        self.admitted_until = now + signals.on_loop
        return 0

    cdef void admit(self, uint64_t now) noexcept:
        self.admitted_until += <uint64_t>self.cost
        self.last_event = now

    cdef uint64_t answer(self, uint64_t max_wait, uint64_t now) noexcept:
        """Note that a request has its answer. Return for how long it has just held the loop."""
        cdef uint64_t this_turn = now - min(now, self.due) if self.due else 0
        cdef uint64_t total = self.blocked + (this_turn if this_turn > SLOW_TURN else 0)
        cdef uint64_t held = min(this_turn, now - min(now, self.last_event))
        # Capped, so that one pause of the whole process does not pass for the cost of a request.
        self.cost += (min(total - min(total, self.accounted), max_wait) - self.cost) / 4
        self.accounted = total
        self.last_event = now
        return held
