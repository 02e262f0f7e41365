"""A run: storms of faults under load, each followed by recovery, a calm, and a reading."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak import recovery
from tests.soak.faults import inflict
from tests.soak.load import CROWD, FLOOD, FULL, GREEDY, Load, roam
from tests.soak.record import TIMEOUT, Outage, Record, Span
from tests.soak.schedule import HOSTS, KINDS, REPLACE_WORKERS, storms
from tests.soak.verdicts import stays_flat

_HANDSHAKE = 0.5  # seconds for a worker to read the first reply that Redis has sent it


class Run:
    def __init__(self, fleet, say):
        self._fleet = fleet
        self._hosts = list(fleet.hosts.values())
        self._say = say
        self._record = Record()
        self._outages = dict.fromkeys(HOSTS, 0)  # as each host last counted them
        self._counted_at = time.monotonic()

    def soak(self, seed, pace, seconds):
        """It goes on until every kind of fault has come, and ends early if a host stays ill."""
        record, deadline = self._record, time.monotonic() + seconds
        self._fleet.push_rules(HOSTS[0], 0)
        with Load([CROWD], self._hosts, record.answers):
            self._wait_for(recovery.zookeeper, recovery.rules)
        for storm in storms(seed, pace):
            self._weather(storm, pace.calm)
            is_done = time.monotonic() > deadline and len(record.faults) >= len(KINDS)
            if is_done or any(each.trouble for each in record.recoveries):
                break
        self._let_threads_end()
        record.logs = {host.name: host.server.log for host in self._hosts}
        return record

    def _weather(self, storm, calm):
        record = self._record
        with Load([CROWD, GREEDY, FLOOD], self._hosts, record.answers):
            self._rejoin({})
            with Load([FULL], self._hosts, record.answers) as full_scans:
                with ThreadPoolExecutor(len(storm)) as pool:
                    spans = dict(zip(storm, pool.map(self._inflict, storm), strict=True))
                healed = time.monotonic()
                full_scans.stop()
                self._rejoin(spans)
                self._wait_for(recovery.zookeeper, recovery.rules, recovery.breaker, since=healed)
            self._say(f"well again after {time.monotonic() - healed:.1f} s")
            time.sleep(max(calm, _HANDSHAKE))
            record.answers += roam(self._hosts)
            self._rejoin({})
        self._wait_for(recovery.slots)
        for host in self._hosts:
            record.usage.setdefault(host.name, []).append(host.usage())
            host.to_redis.requests.clear()
            host.to_zookeeper.requests.clear()

    def _let_threads_end(self):
        """Those of a ZooKeeper session that is closing may linger, and are no leak."""
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and any(
            stays_flat(what, self._record).violations for what in ("threads", "descriptors")
        ):
            time.sleep(0.5)
            for host in self._hosts:
                self._record.usage[host.name][-1] = host.usage()

    def _inflict(self, fault):
        time.sleep(fault.after)
        self._say(str(fault))
        self._record.faults.append(fault)
        return inflict(self._fleet, fault)

    def _wait_for(self, *checks, since=None):
        self._record.recoveries += recovery.wait_for(self._fleet, checks, since or time.monotonic())

    def _rejoin(self, spans):
        """Wait until every worker is connected to Redis, and note the outages until then."""
        record, start = self._record, self._counted_at
        self._wait_for(recovery.workers, recovery.redis)
        self._counted_at = time.monotonic()
        counts = {host.name: host.stats()["redis"]["outages"] for host in self._hosts}
        self._wait_for(recovery.redis)  # in case one of those has only just begun
        end, healed = time.monotonic() + _HANDSHAKE, {}
        for fault, span in spans.items():
            if KINDS[fault.kind] == "Redis":
                healed = dict.fromkeys(fault.hosts, span.end)
            if fault.kind == "restart Redis":
                record.losses.append(Span(span.start, end))
            if fault.kind in REPLACE_WORKERS:
                record.replacements.setdefault(fault.hosts, []).append(Span(span.start, end))
        for name, count in counts.items():
            times = count - self._outages[name]
            if name in healed:
                record.outages.append(Outage(start, healed[name], end, max(1, times)))
            elif times:  # on a busy machine, Redis can miss redis_timeout with no help from us
                self._say(f"host {name} lost Redis unprovoked")
                record.outages.append(Outage(start, start, end, times, provoked=False))
        self._outages = counts
