"""Finds a queue inside this process, and estimates its throughput, from when requests end.

A queue shows in one of two ways. In *rounds* of requests that end in order, even the quickest is
slower each time: a service that has only become slower rises once, and one with a long tail keeps
some quick requests. Or, if requests queue several times and so end too late to be the warning,
there is a *surge*: in two *windows* running, far more arrive than end. A backlog in the process's
thread pools gives either away sooner, if it grows in step with the number in flight.

From then on, Little's law gives the limit: throughput x (baseline + an allowed wait). The baseline
rises only if latency does not follow a cut of the limit, so overload is never learnt as normal.
While requests are refused it decays, which repeats that experiment now and then.

It is told the time, and the GIL is its lock.
"""

cimport cython
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memset

from ..base.clock cimport SECOND
from .flights cimport (
    close_flight, ended_during, forget_flights, has_overtaken, next_generation, open_flight,
    was_left_behind,
)

cdef uint64_t LIFT_AFTER = 30 * SECOND
cdef double CROWD = 8  # among fewer requests, order and growth may be chance
cdef double STEEP = 0.15  # seconds of latency gained each second, as at 1.18 times capacity
cdef double DECAY = 0.98  # of the baseline, in each round


cdef inline double _seconds(uint64_t since, uint64_t now) noexcept:
    return (now - since) * 1e-9 if now > since else 0


cdef inline Round _new_round(uint64_t now) noexcept:
    return Round(now, 0, 0, 0, 0, INFINITY)


@cython.final
cdef class QueueEstimator:
    """A strict one, for traffic that nobody has said shares a pool, needs more evidence."""

    def __init__(self, double max_wait, pool_waiting, bint is_strict):
        self.max_wait, self.pool_waiting, self.is_strict = max_wait, pool_waiting, is_strict
        forget_flights(&self.flights)
        self.reset()

    cdef void reset(self) noexcept:
        memset(&self.known, 0, sizeof(Estimate))
        self.lift(0)

    cdef double limit(self, double share) noexcept:
        """How many may be in flight, if a new one may wait for this share of `max_wait`."""
        cdef double baseline = max(self.known.baseline, self.known.floor)
        # An estimate is no finer than a share of the baseline, so a longer one replaces `max_wait`.
        return max(1.0, self.known.throughput * (baseline + share * max(self.max_wait, baseline)))

    cdef double wait(self) noexcept:
        """The share of `max_wait` that a new request would wait: the inverse of `limit`."""
        cdef double baseline = max(self.known.baseline, self.known.floor)
        if self.known.throughput == 0 or self.flights.counted == 0:
            return 0
        return (max(0.0, (self.flights.counted + 0.5) / self.known.throughput - baseline)
                / max(self.max_wait, baseline))

    cdef void on_reject(self, uint64_t now) noexcept:
        self.known.rejected_at = now
        self.age(now)
        if (self.known.throughput and self.known.backlog.steps == 2
                and _seconds(self.known.backlog.since, now) > self.max_wait / 4):
            self.doubt_backlog(now)

    cdef void begin(self, Flight* flight, uint64_t now) noexcept:
        cdef Estimate* known = &self.known
        cdef double span = _seconds(known.window.since, now), in_flight
        open_flight(&self.flights, flight, now)
        if known.throughput == 0:
            known.window.came += 1
            in_flight = self.flights.opened - self.flights.closed  # long polls too
            if span >= max(self.max_wait / 4, 1.5 * known.baseline):
                self.watch_window(span, now)
            elif fabs(in_flight - known.backlog.in_flight) >= self.flights.counted / 8.0 + 3:
                self.watch_backlog(in_flight, now)
        elif now > known.rejected_at + LIFT_AFTER:
            self.lift(now)

    cdef void end(self, Flight* flight, uint64_t now) noexcept:
        cdef Estimate* known = &self.known
        cdef Round* round = &known.round
        cdef double latency = max(_seconds(flight.began, now), 1e-6), span
        cdef double passed = ended_during(&self.flights, flight)
        cdef bint overtook = flight.ahead >= CROWD and has_overtaken(&self.flights, flight)
        cdef bint was_counted = close_flight(&self.flights, flight)
        known.window.went += 1
        if flight.generation == self.flights.generation:
            self.age(now)
        # A quick request that overtook the crowd, or one that the crowd left behind, was not in it.
        if (overtook and latency <= max(min(1.5 * known.baseline, self.max_wait / 2),
                                        self.max_wait / 10)
                or not was_counted and was_left_behind(&self.flights, flight)):
            return
        self.flights.ended += 1
        if known.is_guess and flight.began <= known.mark.at:  # the backlog is draining
            known.throughput = max(known.throughput, passed / latency)
            round[0] = _new_round(now)
            return
        if known.throughput and not was_counted:  # others queued behind more than they counted
            known.latency, round[0] = max(known.latency, latency), _new_round(now)
            return
        if known.is_guess and flight.began < round.since:
            return
        if known.baseline == 0:
            round.since, known.baseline = now, min(latency, self.max_wait / 2)
        round.count += 1
        round.latency += latency
        round.squares += latency * latency
        round.in_flight += flight.ahead + 1
        round.least = min(round.least, 0 if overtook else latency)
        span = _seconds(round.since, now)
        if known.throughput == 0:
            if round.count >= 4 and 4 * span * round.count >= round.latency and span >= 0.005:
                self.watch_round(span, now)
            return
        latency = round.latency / round.count
        if (round.count >= max(16.0, 3 * round.in_flight / round.count) and span > known.latency
                or round.count >= 3 and span > max(1.0, 4 * latency)
                # Under too high a limit, the queue would grow faster than the round.
                or round.count >= 16 and latency > 2 * known.latency + self.max_wait):
            self.adjust(now)

    cdef void age(self, uint64_t now) noexcept:
        if _seconds(self.flights.generation_began, now) > max(1.0, 3 * self.known.latency):
            next_generation(&self.flights, now)

    cdef bint is_long(self, double throughput) noexcept:
        """Whether more are in flight than this throughput can end in time."""
        cdef double allowed = self.known.baseline + max(self.max_wait, self.known.baseline)
        return self.flights.counted >= max(CROWD, throughput * allowed)

    cdef void engage(self, double throughput, double latency, uint64_t now) noexcept:
        self.known.throughput, self.known.floor = throughput, (latency - self.max_wait) / 2
        self.known.is_guess, self.known.rejected_at = True, now
        self.known.backlog.since, self.known.backlog.ended_before = now, self.flights.ended
        self.known.round, self.known.mark = _new_round(now), Mark(now, 0, 0)

    cdef void lift(self, uint64_t now) noexcept:
        self.known.throughput = self.known.rises = self.known.is_guess = 0
        self.known.round, self.known.mark = _new_round(now), Mark(0, 0, 0)
        self.known.window = Window(now, self.flights.ended, 0, 0, 0)
        self.known.backlog = Backlog(0, INFINITY, 0, 0, now, 0)

    cdef double ask_pools(self) noexcept:
        return self.pool_waiting()

    cdef void watch_backlog(self, double in_flight, uint64_t now) noexcept:
        """Engage if the pools' backlog has kept pace with two steps up of the number in flight.

        A background job's does not. The requests that are not waiting give the pool's size, and so
        its throughput. If that is far from the peak, they may be waiting for something else. Then
        the best throughput seen stands in, once the growth has lasted too long to be one burst.
        """
        cdef Estimate* known = &self.known
        cdef Backlog last = known.backlog
        cdef double waiting = INFINITY, span = _seconds(last.since, now), pace, throughput
        known.backlog = Backlog(in_flight, INFINITY, 0, 0, now, self.flights.ended)
        if self.is_long(known.peak / 3):  # another thread may run during the call
            known.backlog.waiting = waiting = self.ask_pools()
        pace = (waiting - last.waiting) / (in_flight - last.in_flight)
        if known.throughput or not (in_flight > last.in_flight and 0.5 <= pace <= 4):
            return
        known.backlog = Backlog(
            in_flight, waiting, min(last.steps + 1, 2), 0, last.since, last.ended_before)
        if last.steps == 0:
            return
        throughput = (self.flights.counted - 1 - waiting) / known.baseline if known.rounds else 0
        if (throughput > 0 and max(0.75 * known.peak, 0.5 / known.baseline) <= throughput
                <= max(4 * known.peak, CROWD / known.baseline) and self.is_long(0.6 * throughput)):
            self.engage(throughput, 0, now)
        elif span >= self.max_wait / 4:
            throughput = max(known.peak, (self.flights.ended - last.ended_before) / span)
            if self.is_long(1.25 * throughput):
                self.engage(max(throughput, 1 / max(self.max_wait / 4, known.baseline)), 0, now)

    cdef void doubt_backlog(self, uint64_t now) noexcept:
        """Lift the limit if the backlog keeps growing without requests, or goes while none ends."""
        cdef Backlog* backlog = &self.known.backlog
        cdef Backlog last = backlog[0]
        backlog.in_flight, backlog.since = self.flights.opened - self.flights.closed, now
        backlog.waiting = self.ask_pools()
        # Over a long overload it would grow three times by chance, so it must be far too long.
        if backlog.waiting < last.waiting or not (
                self.known.is_guess or backlog.waiting > 4 * backlog.in_flight):
            backlog.doubts = 0
        elif backlog.waiting - last.waiting > max(0.0, 4 * (backlog.in_flight - last.in_flight)):
            backlog.doubts += 1
        if backlog.doubts >= 3 or (
                backlog.waiting == 0 and backlog.ended_before == self.flights.ended):
            self.lift(now)

    cdef void watch_window(self, double span, uint64_t now) noexcept:
        """Learn the peak, and look for a surge above it.

        Many long polls that begin together look like one, so a strict estimator does not judge.
        """
        cdef Estimate* known = &self.known
        cdef Window last = known.window
        cdef double throughput = (self.flights.ended - last.ended_before) / span
        known.peak += (throughput - known.peak) * (0.25 if throughput > known.peak else 0.01)
        known.window = Window(now, self.flights.ended, 0, 0, 0)
        if (not self.is_strict and known.rounds >= 4
                and span < max(3 * known.baseline, self.max_wait / 2)
                and last.came > max(5 * last.went + 6, 2 * known.peak * span)):
            known.window.surges = last.surges + 1
        if known.window.surges >= 2 and self.is_long(2 * known.peak):
            known.backlog.steps = 0
            self.engage(max(known.peak, 1 / span), 0, now)

    cdef void watch_round(self, double span, uint64_t now) noexcept:
        """Look for rises of the least latency, and learn the baseline while nothing piles up."""
        cdef Estimate* known = &self.known
        cdef Round round = known.round
        cdef Mark* mark = &known.mark
        cdef double in_flight = round.in_flight / round.count, throughput = round.count / span
        known.round, known.latency = _new_round(now), round.latency / round.count
        known.rounds = min(known.rounds + 1, 4)
        if (round.least <= 0.8 * mark.latency or mark.at == 0
                or _seconds(mark.at, now) > 4 * (mark.latency + max(span, self.max_wait))):
            mark[0], known.rises = Mark(now, round.least, in_flight), 0
        elif round.least > 1.1 * mark.latency + self.max_wait / 10:
            mark.at, mark.latency = now, round.least
            known.rises += 1
            if known.rises == 1:
                known.first = mark[0]
            elif self.is_queue(in_flight, throughput):
                known.backlog.steps = 0
                self.engage(throughput, known.latency, now)
                return
        if ((known.rises == 0 or in_flight < 1.25 * mark.in_flight)
                and self.flights.counted < 1.5 * throughput * known.latency + 2):
            known.baseline += (known.latency - known.baseline) * min(span / 2, 0.5)

    cdef bint is_queue(self, double in_flight, double throughput) noexcept:
        """Whether the rises so far, with these means of the latest round, are enough."""
        cdef Mark first = self.known.first, last = self.known.mark
        # Long latencies vary enough to rise twice by chance, so they get a third if there is time.
        cdef bint is_short = first.latency <= self.max_wait
        cdef double soared = self.flights.counted / in_flight
        cdef bint two_will_do = (
            is_short and soared > 6 if self.is_strict else is_short or soared > 64)
        if (self.known.rises < 3 - two_will_do or last.latency < 1.5 * self.known.baseline
                or in_flight < 1.5 * first.in_flight + 1 or not self.is_long(1.25 * throughput)):
            return False
        # A service that slows gradually rises too, but gently, and few more are in flight.
        return not self.is_strict or (
            last.latency - first.latency > STEEP * _seconds(first.at, last.at)
            and self.flights.counted >= 1.25 * in_flight + 2 * sqrt(in_flight))

    cdef void adjust(self, uint64_t now) noexcept:
        """Measure the throughput under the limit. The mark is the round before a cut."""
        cdef Estimate* known = &self.known
        cdef Round round = known.round
        cdef Mark* mark = &known.mark
        cdef double latency = round.latency / round.count, in_flight = round.in_flight / round.count
        cdef double error = sqrt(max(0.0, round.squares / round.count - latency ** 2) / round.count)
        cdef double throughput = in_flight / latency
        cdef bint has_rejected = known.rejected_at > round.since
        cdef bint was_cut = in_flight < 0.75 * mark.in_flight
        cdef double halfway = mark.latency * sqrt(in_flight / mark.in_flight) if was_cut else 0
        if in_flight >= 1.5 and latency - error > 1.2 * known.latency:
            mark.in_flight = 0  # the service may be changing, so there is nothing to compare
        elif in_flight < 1.5 or was_cut and latency - error > halfway:
            # Latency did not follow the cut, so there is no queue left.
            if was_cut:
                throughput = max(throughput, mark.in_flight / mark.latency)
            known.baseline, mark.in_flight = latency, 0
        elif in_flight >= 0.95 * mark.in_flight or latency + error < halfway:
            mark[0] = Mark(now, latency, in_flight)
        known.baseline = min(known.baseline * (DECAY if has_rejected else 1), latency + 2 * error)
        if not has_rejected and latency < known.baseline + max(self.max_wait, known.baseline):
            throughput = max(throughput, known.throughput)  # it served all, and could serve more
        elif latency < 1.05 * known.baseline:  # it refused with no queue
            throughput *= 1.4
        if not known.is_guess:  # a round may have only the hits of a cache
            throughput = min(throughput, 3 * known.throughput)
        known.throughput, known.latency = throughput, latency
        known.floor, known.is_guess = (latency - self.max_wait) / 2, False
        known.round = _new_round(now)
