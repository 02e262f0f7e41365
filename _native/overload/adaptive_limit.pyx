"""Finds the limit of `concurrency="auto"`, for a queue inside this process.

There is no limit until a queue shows: as a *streak* of slow requests that end in order while more
are in flight than Little's law explains; as a *surge* of arrivals that do not end when they should;
or as *rounds* in which latency and the number in flight both keep growing. From then on the limit
is throughput x (baseline + an allowed wait).

The baseline falls freely, but rises only by experiment. If latency follows a cut of the limit, it
was a queue. If it does not, there is no queue left, and that latency is the baseline. So overload
is never learnt as normal. While requests are being refused, a *probe* repeats this now and then.

It is told the time, and the GIL is its lock. All that it shares is one word of its rule's record:
the throughput and latency of the service, without which a new process could not tell a surge.
"""

cimport cython
from libc.math cimport ceil, fabs, floor, sqrt
from libc.string cimport memset

from ..base.atomics cimport load, store
from ..base.clock cimport MILLISECOND, NEVER, SECOND
from ..shm.records cimport index_of

cdef double WAIT_SHARE = 0.4  # of max_wait, as for a standing queue before the gate
cdef double SLOW = 1.5  # times the usual latency
cdef double STREAK = 6  # requests
cdef double FEW_REFUSED = 0.2  # for each that is served
cdef double PROBE_DEPTH = 0.75  # of the baseline
cdef uint64_t PROBE_SPACING = 20  # times as long as the last one took
cdef uint64_t DEFAULT_MAX_WAIT = 250 * MILLISECOND
cdef uint64_t RELAX_AFTER = SECOND
cdef uint64_t LIFT_AFTER = 30 * SECOND
cdef uint64_t MOST = 0xFFFFFFFFULL  # of each half of the shared word


cdef inline double _seconds(uint64_t since, uint64_t now) noexcept:
    return (now - since) / 1e9 if now > since else 0


cdef inline void _restart(Sums* sums, uint64_t now) noexcept:
    memset(sums, 0, sizeof(Sums))
    sums.since = now


cdef inline void _add(Sums* sums, double latency) noexcept:
    sums.count += 1
    sums.total += latency
    sums.squares += latency * latency


cdef inline double _slope(Sums* sums) noexcept:
    """Seconds of latency gained each second, by least squares."""
    return ((sums.count * sums.products - sums.times * sums.total)
            / (sums.count * sums.time_squares - sums.times * sums.times))


cdef inline bint _is_complete(Sums* round, bint is_limited, uint64_t now) noexcept:
    """Its mean is known well enough, or it has gone on long enough."""
    cdef double error = 0.03 if is_limited else 0.12  # latencies in a queue are not independent
    cdef double mean = round.total / round.count, span = _seconds(round.since, now)
    cdef double variance = round.squares / round.count - mean * mean
    if round.count < 4 or span < max(2 * mean, 0.05):
        return False
    # Only the quick ones may have ended. Some never do, so the wait for the others is bounded.
    if is_limited and (round.count < 2 * round.busy / span
                       or round.total < 0.5 * round.busy and span < 2):
        return False
    return round.count >= 8 and variance / round.count <= (error * mean) ** 2 or (
        span >= max(6 * mean, 1.0))


@cython.final
cdef class AdaptiveLimit:
    """A `limit` of 0 is none. `max_wait` is in nanoseconds, or 0; `baseline` is in seconds."""

    def __init__(self, Record record not None):
        self.record = record

    @property
    def in_flight(self):
        return self.live + self.stuck

    cpdef void refresh(self, uint64_t resets) noexcept:
        """Forget all but the requests in flight, if the host has been reset since the last call."""
        if resets == self.resets:
            return
        self.resets = resets
        self.set_limit(0, 0)
        self.is_warm = self.is_probing = False
        self.baseline = self.usual = self.throughput = self.before_probe = self.aim = 0
        self.marked_latency = self.marked_in_flight = self.marked_residence = self.marked_slow = 0
        self.steady_throughput = self.steady_latency = self.came = self.came_before = self.went = 0
        self.last_rejected = self.window_began = self.probe_began = self.next_probe = 0

    cdef uint64_t allowance(self, uint64_t owner, int rank, uint64_t now) noexcept:
        """How many may be in flight now in the process that `owner` stands for."""
        if owner != self.owner:  # a fork does not inherit its parent's requests
            self.owner = owner
            self.live = self.stuck = 0
            if not self.is_warm:
                self.recall()
        if self.limit and now > self.last_rejected + RELAX_AFTER:
            # It is kept a while in case the overload returns, but with room for a burst.
            if now > self.last_rejected + LIFT_AFTER:
                self.is_probing = False
                self.marked_in_flight = 0
                self.set_limit(0, now)
            elif not (self.is_relaxed or self.is_cut):
                self.set_limit(ceil(self.limit * self.ceiling() / self.goal()), now)
                self.is_relaxed = True
        return self.limit + self.stuck if self.limit else NEVER

    cdef void on_reject(self, int rank, uint64_t now) noexcept:
        """The limit has kept a request out."""
        self.last_rejected = now
        self.round.refused += 1
        # Requests that hang must not keep the others out for ever.
        if self.limit and _seconds(self.last_progress, now) > max(3 * self.usual, 1.0):
            self.is_probing = False
            self.stuck, self.stuck_since, self.live = self.stuck + self.live, now, 0
            self.set_limit(self.limit, now)

    cdef void begin(self, Flight* flight, int rank, uint64_t now) noexcept:
        self.pass_time(now)
        if self.live == 0:
            self.last_progress = now
        flight[0] = Flight(True, now, self.live, self.ended)
        self.live += 1
        if self.limit == 0:
            self.watch_surge(now)

    cdef void end(self, Flight* flight, uint64_t now) noexcept:
        cdef double latency = max(_seconds(flight.began, now), 1e-6), mean
        cdef uint64_t passed = self.ended - flight.ended_before
        flight.is_open = False
        self.pass_time(now)
        self.last_progress = now
        if flight.began < self.stuck_since:  # the others may have queued behind it
            self.stuck -= self.stuck > 0
            self.is_draining = self.limit > 0
            self.settled = now + <uint64_t>(self.aim * 1e9)
            return
        self.live -= self.live > 0
        self.went += 1
        if not self.is_warm and self.round.count < 4:
            self.baseline = self.usual = (self.round.total + latency) / (self.round.count + 1)
            if self.round.count == 0:
                _restart(&self.round, now)
        # A quick request that overtook a crowd says nothing of the crowd's queue.
        if flight.ahead < 8 or 4 * passed >= flight.ahead or latency > SLOW * self.usual:
            self.ended += 1
            if self.limit == 0:
                self.watch_streak(latency, flight.ahead, passed, now)
        if self.is_draining:
            # A round begins once the requests that are ending have lived under the new limit.
            if self.live >= self.limit:
                self.settled = now + <uint64_t>(self.aim * 1e9)
            elif now >= self.settled and flight.began >= self.changed:
                self.is_draining = False
                _restart(&self.round, now)
            return
        if self.limit and flight.began < self.changed:
            return
        _add(&self.round, latency)
        if _is_complete(&self.round, self.limit > 0, now):
            mean = self.round.total / self.round.count
            if self.limit:
                self.adjust(mean, self.round.busy / _seconds(self.round.since, now), now)
            else:
                self.watch_round(mean, now)
            _restart(&self.round, now)

    cdef void recall(self) noexcept:
        cdef uint64_t word = load(&self.record.host.memory.latencies[index_of(self.record)])
        self.steady_throughput = (word >> 32) / 1e3
        self.baseline = self.steady_latency = (word & MOST) / 1e6

    cdef void pass_on(self, double throughput, double latency) noexcept:
        store(&self.record.host.memory.latencies[index_of(self.record)],
              <uint64_t>min(throughput * 1e3, MOST) << 32 | <uint64_t>min(latency * 1e6, MOST))

    cdef void pass_time(self, uint64_t now) noexcept:
        self.round.busy += self.live * _seconds(self.last_event, now)
        self.last_event = now

    cdef double goal(self) noexcept:
        """The latency to keep to under overload."""
        cdef double max_wait = (self.max_wait or DEFAULT_MAX_WAIT) / 1e9
        return self.baseline + max(WAIT_SHARE * max_wait, self.baseline * WAIT_SHARE)

    cdef double ceiling(self) noexcept:
        """The latency that a burst may reach."""
        return self.baseline + (self.goal() - self.baseline) / WAIT_SHARE

    cdef void set_limit(self, double limit, uint64_t now) noexcept:
        self.limit = <uint64_t>min(limit, 1e9)
        self.is_draining = self.limit > 0
        self.is_cut = self.is_relaxed = False
        self.changed = self.settled = self.last_progress = now
        _restart(&self.round, now)
        _restart(&self.streak, now)

    cdef void aim_at(self, double aim, double latency, uint64_t now) noexcept:
        """Set the limit that turns `latency` into `aim` if throughput holds."""
        cdef double limit = self.throughput * aim
        self.set_limit(max(floor(limit + 0.1) if self.is_probing else ceil(limit - 0.1), 1.0), now)
        self.aim = self.limit / self.throughput
        self.is_cut = aim < 0.8 * latency
        self.last_rejected = now

    cdef void watch_streak(
        self, double latency, double ahead, double passed, uint64_t now
    ) noexcept:
        cdef Sums* streak = &self.streak
        cdef double span, throughput, explained, capacity, tolerance, grown
        if latency <= SLOW * self.usual:
            streak.count = 0
            return
        if streak.count == 0:
            _restart(streak, now)
            self.streak_in_flight = self.live
        span = _seconds(streak.since, now)
        _add(streak, latency)
        streak.times += span
        streak.time_squares += span * span
        streak.products += span * latency
        streak.ahead += ahead
        streak.disorder += fabs(passed - ahead)
        if streak.count < STREAK or span < max(0.9 * self.usual, latency / 4, 0.02):
            return
        throughput = (streak.count - 1) / span
        explained = throughput * max(latency, streak.total / streak.count)
        # A streak is picked for being slow, so it understates what the service can do.
        capacity = max(throughput * (1 + 2 / sqrt(streak.count)),
                       min(self.steady_throughput, 2.5 * throughput))
        tolerance = min(0.03 * streak.count, 0.3)  # a few may end in order by chance
        grown = self.live - self.streak_in_flight
        # A service that is only slower has no slope, and one that is filling up has no order.
        # In one with a long tail most requests pass the streak by, and no more are in flight.
        if (_slope(streak) > 0.2 and streak.disorder < tolerance * streak.ahead
                and (grown > 1.5 * sqrt(streak.came) or streak.came - grown < streak.count)
                and self.live > max(1.25 * explained, explained + 2 * sqrt(explained))
                and self.live > capacity * self.ceiling()):
            self.engage(throughput, latency, now)
        elif span > 2 * latency:
            streak.count = 0

    cdef void watch_surge(self, uint64_t now) noexcept:
        """A request that queues several times, as in FastAPI, ends too late to be the warning."""
        cdef double span = _seconds(self.window_began, now), best = self.steady_throughput
        cdef double window = max(SLOW * max(self.steady_latency, self.usual), self.goal() / 2)
        self.came += 1
        self.streak.came += 1
        if span < window:
            return
        if (best > 0 and span < 2 * window and 5 * self.went < min(self.came, self.came_before)
                and min(self.came, self.came_before) > 2 * best * span + STREAK
                and self.live > 2 * best * self.ceiling() + 2 * STREAK):
            self.engage(max(best, self.went / span), self.goal(), now)
        self.came_before = self.came if span < 2 * window else 0
        self.came = self.went = 0
        self.window_began = now

    cdef void engage(self, double throughput, double latency, uint64_t now) noexcept:
        self.is_warm = self.is_guessed = True
        self.is_in_doubt = False
        self.throughput, self.usual = throughput, latency
        self.next_probe = now + 5 * SECOND
        self.aim_at(max(self.goal(), latency / 2), latency, now)

    cdef void watch_round(self, double latency, uint64_t now) noexcept:
        cdef double span = _seconds(self.round.since, now)
        cdef double mean_in_flight = min(self.round.busy / span, <double>self.live)
        cdef double residence = mean_in_flight * span / self.round.count  # by Little's law
        # The mean by time spent, which a changing share of quick requests does not move.
        cdef double slow = self.round.squares / self.round.total
        cdef double noise = 2 * sqrt(self.marked_in_flight)
        self.usual = self.usual + (latency - self.usual) / 4 if self.is_warm else latency
        self.baseline = min(self.baseline, self.usual) if self.is_warm else latency
        self.is_warm = True
        if self.round.count >= 8 and self.round.busy < 1.1 * self.round.total:
            self.steady_throughput = max(self.steady_throughput, self.round.count / span)
            self.steady_latency = latency
            self.pass_on(self.steady_throughput, latency)
        if latency <= self.goal():
            self.marked_in_flight = 0
        elif self.marked_in_flight == 0 or latency < self.marked_latency:
            self.marked_in_flight = max(mean_in_flight, <double>self.live, 2.0)
            self.mark(latency, residence, slow)
        elif mean_in_flight <= self.marked_in_flight + noise / 2:  # slower, with no more waiting
            self.mark(latency, residence, slow)
        elif (mean_in_flight > SLOW * self.marked_in_flight + noise
              and residence > SLOW * self.marked_residence and slow > SLOW * self.marked_slow
              and latency > max(SLOW * self.marked_latency, self.ceiling())):
            self.engage(self.round.count / span, latency, now)

    cdef void mark(self, double latency, double residence, double slow) noexcept:
        self.marked_latency, self.marked_residence, self.marked_slow = latency, residence, slow

    cdef bint has_no_queue(self, double latency) noexcept:
        """The verdict on a cut. One that would raise the baseline much has to be given twice."""
        cdef bint has_followed = latency <= max(1.2 * self.aim, sqrt(self.aim * self.usual))
        cdef bint verdict = self.is_cut and (
            self.limit == 1 or not has_followed or self.aim < 0.85 * self.baseline < latency)
        # Cutting a small limit again would cost too much of the throughput.
        self.is_in_doubt = (verdict and not self.is_in_doubt and self.limit >= 5
                            and latency > SLOW * self.baseline)
        return verdict and not self.is_in_doubt

    cdef void adjust(self, double latency, double mean_in_flight, uint64_t now) noexcept:
        cdef bint has_rejected = self.last_rejected >= self.round.since
        cdef bint is_unqueued = self.has_no_queue(latency)
        cdef double before = self.baseline, throughput = mean_in_flight / latency
        # A service that has become quicker hides its new baseline behind a longer queue.
        cdef bint is_quicker = (
            throughput > 2 * self.throughput and latency < 0.7 * self.usual and not self.is_guessed)
        self.is_guessed = False
        self.usual = latency
        self.baseline = latency if is_unqueued else min(before, latency)
        if has_rejected and not self.is_probing:
            self.pass_on(max(self.steady_throughput, throughput), self.baseline)
        if self.is_probing and (is_unqueued or not has_rejected):
            self.is_probing = False
            self.throughput = max(self.throughput, self.before_probe)
            self.next_probe = now + PROBE_SPACING * (now - self.probe_began)
        if is_unqueued or self.is_cut and not has_rejected:
            if self.baseline > 2 * before:  # capacity may have fallen in the midst of the round
                self.next_probe = min(self.next_probe, now + <uint64_t>(10e9 * latency))
            self.throughput = max(self.throughput, throughput)
            self.aim_at(self.goal(), 0, now)
        elif not (has_rejected and throughput > 0):
            return
        elif (self.round.refused < FEW_REFUSED * self.round.count and not self.is_probing
              and latency < 1.15 * self.ceiling()):
            # Chance does as much to a service with room to spare, so it is treated as a burst.
            self.throughput, self.is_cut = throughput, False
            if throughput * self.ceiling() > self.limit + 0.5:
                self.aim_at(min(self.ceiling(), 2 * self.limit / throughput), latency, now)
                self.is_relaxed = True
        else:
            if (not self.is_probing and self.live + 1 >= 0.8 * self.limit
                    and (is_quicker or now >= self.next_probe and latency > 0.7 * self.goal())):
                self.is_probing, self.probe_began, self.before_probe = True, now, throughput
            self.throughput = throughput
            if self.is_probing:
                self.aim_at(max(PROBE_DEPTH * self.baseline, latency / 2), latency, now)
            elif latency > 1.15 * self.goal():
                self.aim_at(min(max(self.goal(), latency / 2), 0.7 * latency), latency, now)
            elif throughput * self.goal() > self.limit + 0.5:
                self.aim_at(min(self.goal(), 2 * self.limit / throughput), latency, now)
            else:
                self.is_cut = False
