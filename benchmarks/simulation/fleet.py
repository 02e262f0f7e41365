"""A fleet in one thread. Only the clock and the network are simulated, so a run is repeatable."""

import heapq
import itertools
import random
from collections import Counter
from functools import partial

from pyguard._native.ratelimit.reservation import OPERATIONS
from pyguard._native.redis.batches import Batches
from pyguard._native.redis.fleet_store import FleetStore
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import Record
from pyguard._redis.upkeep import GATHER_SECONDS
from pyguard._redis.wire import BUCKET
from pyguard._state.file import private_host
from pyguard.config.rates import parse_rates
from pyguard.limiter import Limiter
from pyguard.testing import FakeClock

SECOND = 1_000_000  # times here are whole microseconds, as on Redis's clock
EPOCH = 1_800_000_000 * SECOND
_TIMEOUT_NS = 100_000_000

# Goes before the script. The last argument is the time, and each key's expiry is kept beside it.
_SHIM = b"""
local real, clock = redis, tonumber(table.remove(ARGV))
local function call(command, key, value, unit, life)
  if command == 'TIME' then return {math.floor(clock / 1e6), clock % 1e6} end
  local left = (real.call('HGET', 'expiries', key) or 0) - math.floor(clock / 1000)
  if left < 0 then real.call('DEL', key) end
  if command == 'PTTL' then return left end
  if command ~= 'SET' then return real.call(command, key) end
  assert(unit == 'PX' and string.match(life, '^[1-9]%d*$'))
  real.call('HSET', 'expiries', key, string.format('%d', math.floor(clock / 1000) + life))
  return real.call('SET', key, value)
end
local function call_many(command, ...)
  if command ~= 'MGET' then return call(command, ...) end
  local values = {}
  for i, key in ipairs({...}) do values[i] = call('GET', key) end
  return values
end
local redis = {call = call_many, pcall = call, status_reply = real.status_reply}
"""


def _words(packed):
    while packed:
        size, _, packed = packed.partition(b"\r\n")
        yield packed[: int(size[1:])]
        packed = packed[int(size[1:]) + 2 :]


class TimedScript:
    """bucket.lua, told what time it is. It empties the client's database."""

    def __init__(self, client):
        client.flushdb()
        self._client = client
        self._sha = client.script_load(_SHIM + BUCKET.source)

    def run(self, timed_calls):
        pipeline = self._client.pipeline(transaction=False)
        for at, script_call in timed_calls:
            pipeline.evalsha(self._sha, *_words(script_call.pack(0, script_call.size)), EPOCH + at)
        return pipeline.execute()


class _SimulatedStore(FleetStore):
    def __init__(self, attachment, send, on_debit):
        super().__init__(attachment, _TIMEOUT_NS, b"simulation:", send=send, on_debit=on_debit)
        self._send = send
        self.batches = Batches(attachment)

    def call(self, script_call):
        """For a ``send`` that answers before it returns."""
        self._send(self, script_call)


def start_take(limiter, cost, max_delay):
    """Begin to take tokens, and return the reservation. It does not wait."""
    return limiter._start(OPERATIONS["take"], "", cost, ..., max_delay)


def make_host(
    clock, rate, burst, send, hosts=1, *, exact=True, on_debit=None, on_outage=None, max_keys=64
):
    """A limiter with host memory of its own. ``send(store, script_call)`` replaces its socket."""
    attachment = Attachment(private_host(max_keys), clock._buffer, True)
    store = _SimulatedStore(attachment, send, on_debit)
    store.hosts, store.serves_requests = hosts, True
    rates = parse_rates(rate, "limit", burst)
    return Limiter(Record(attachment, "limiter", "limit"), store, rates, on_outage, exact)


class Fleet:
    """Hosts that share one key. Each way to Redis takes from 1/4 to 3/4 of ``round_trip``."""

    def __init__(self, client, hosts, rate, burst=None, round_trip=0.001, *, exact=True):
        self.served = []  # (time, cost)
        self.asked, self.refused = Counter(), Counter()  # requests, by host
        self.calls = self.waits = 0  # of Redis; requests that waited for one
        self._script = TimedScript(client)
        self._clock, self._now = FakeClock(), 0
        self._random = random.Random(0)
        self._round_trip = round_trip * SECOND
        self._order = itertools.count()
        self._outbound, self._inbound, self._replies = [], [], {}
        self._hosts = [
            make_host(
                self._clock, rate, burst, self._send, hosts, exact=exact, on_debit=self._gather
            )
            for _ in range(hosts)
        ]

    def run(self, requests, max_delay=0):
        """``requests`` are (time, host, cost), in order. Each may wait ``max_delay`` seconds."""
        for at, host, cost in requests:
            self._deliver(at)
            self._move_to(at)
            self.asked[host] += 1
            limiter = self._hosts[host]
            reservation = start_take(limiter, cost, int(max_delay * 1e9))
            if reservation.script_call is None:
                self._decide(reservation, host, cost)
            else:
                self.waits += 1
                then = partial(self._decide, reservation, host, cost)
                self._send(limiter._store, reservation.script_call, then)
        self._deliver(float("inf"))
        for limiter in self._hosts:
            limiter._store.attachment.close()
        self.served.sort()
        return self

    def _decide(self, reservation, host, cost):
        if reservation.script_call is not None:
            reservation.settle()
        if reservation.decision:
            delay = max(0, reservation.due - self._clock._memory[0])
            self.served.append((self._now + delay / 1000, cost))
        else:
            self.refused[host] += 1

    def _move_to(self, at):
        self._clock._memory[0] += (at - self._now) * 1000
        self._now = at

    def _send(self, store, script_call, then=None):
        there, back = (int(self._round_trip * self._random.uniform(0.25, 0.75)) for _ in "12")
        self.calls += 1
        number = next(self._order)
        heapq.heappush(self._outbound, (self._now + there, number, script_call))
        heapq.heappush(self._inbound, (self._now + there + back, number, store, script_call, then))

    def _gather(self, store):
        at = self._now + int(GATHER_SECONDS * SECOND)
        heapq.heappush(self._inbound, (at, next(self._order), store, None, None))

    def _write_back(self, store):
        store.has_new_debits = False
        for backlog in (True, False):
            for script_call in store.batches.take(backlog=backlog):
                self._send(store, script_call)
        if store.batches:
            store.has_new_debits = True
            self._gather(store)

    def _deliver(self, until):
        while self._inbound and self._inbound[0][0] <= until:
            at, number, store, script_call, then = heapq.heappop(self._inbound)
            self._move_to(at)
            if script_call is None:
                self._write_back(store)
                continue
            if number not in self._replies:
                self._run_arrived()
            assert store.answer(script_call, 0, script_call.size, self._replies.pop(number))
            if then:
                then()

    def _run_arrived(self):
        arrived = []
        while self._outbound and self._outbound[0][0] <= self._now:
            arrived.append(heapq.heappop(self._outbound))
        replies = self._script.run([(at, script_call) for at, _, script_call in arrived])
        self._replies.update(zip([number for _, number, _ in arrived], replies, strict=True))
