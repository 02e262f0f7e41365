"""A run: storms of faults under load, each followed by recovery, a calm, and a reading."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.soak import load, recovery
from tests.soak.faults import inflict
from tests.soak.load import CROWD, FLOOD, FULL, GREEDY, Load, ask, roam
from tests.soak.record import TIMEOUT, Outage, Record, Span
from tests.soak.schedule import FAILOVERS, HOSTS, KINDS, LOSE_DATA, REPLACE_WORKERS, storms
from tests.soak.verdicts import stays_flat

_HANDSHAKE = 0.5  # seconds for a worker to read the first reply that Redis has sent it
_AFTER_THE_UPGRADE = [load.GUESSER, load.HOLDER, load.UPLOADER, load.QUITTER]


class Run:
    def __init__(self, fleet, say):
        self._fleet = fleet
        self._hosts = list(fleet.hosts.values())
        self._say = say
        self._record = Record(fleet.setup.has_zookeeper)
        self._counts = {name: {} for name in HOSTS}  # each host's last figures for Redis
        self._counted_at = time.monotonic()

    def soak(self, seed, pace, seconds):
        """It goes on until every kind of fault has come, and ends early if a host stays ill."""
        record, deadline = self._record, time.monotonic() + seconds
        fleet = self._fleet
        self._push_rules()
        for storm in storms(seed, pace, fleet.setup):
            if fleet.is_upgraded and not fleet.has_bans:
                self._push_rules()
            self._weather(storm, pace.calm)
            have_come = {fault.kind for fault in record.faults}.issuperset(fleet.setup.kinds)
            is_done = time.monotonic() > deadline and have_come and fleet.has_bans
            if is_done or any(each.trouble for each in record.recoveries):
                break
        self._let_threads_end()
        record.logs = {host.name: host.server.log for host in self._hosts}
        return record

    def _push_rules(self):
        self._fleet.has_bans = self._fleet.is_upgraded
        self._fleet.push_rules(HOSTS[0], self._fleet.release + 1)
        with Load([CROWD], self._hosts, self._record.answers):
            self._wait_for(recovery.zookeeper, recovery.rules)

    def _weather(self, storm, calm):
        record, is_upgraded = self._record, self._fleet.is_upgraded
        clients = [CROWD, GREEDY, FLOOD, *(_AFTER_THE_UPGRADE if is_upgraded else [])]
        with Load(clients, self._hosts, record.answers):
            self._rejoin({})
            with Load([FULL], self._hosts, record.answers) as full_scans:
                with ThreadPoolExecutor(len(storm)) as pool:
                    spans = dict(zip(storm, pool.map(self._inflict, storm), strict=True))
                healed = time.monotonic()
                full_scans.stop()
                self._rejoin(spans)
                kinds = {fault.kind for fault in storm}
                if "push rules" in kinds and kinds & FAILOVERS:  # the replica may have missed it
                    self._fleet.push_rules(HOSTS[0], self._fleet.release)
                self._wait_for(recovery.zookeeper, recovery.rules, recovery.breaker, since=healed)
            self._say(f"well again after {time.monotonic() - healed:.1f} s")
            time.sleep(max(calm, _HANDSHAKE))
            record.answers += roam(self._hosts)
            self._rejoin({})
        self._wait_for(recovery.slots)
        if is_upgraded:
            self._wait_for(recovery.semaphore)
            for host in self._hosts:
                record.usage.setdefault(host.name, []).append(host.usage())
        for proxy in self._fleet.proxies("Redis", HOSTS) + self._fleet.proxies("ZooKeeper", HOSTS):
            proxy.requests.clear()

    def _let_threads_end(self):
        """Those of a ZooKeeper session that is closing may linger, and are no leak."""
        deadline = time.monotonic() + TIMEOUT
        while (
            self._record.usage
            and time.monotonic() < deadline
            and any(
                stays_flat(what, self._record).violations for what in ("threads", "descriptors")
            )
        ):
            time.sleep(0.5)
            for host in self._hosts:
                self._record.usage[host.name][-1] = host.usage()

    def _inflict(self, fault):
        time.sleep(fault.after)
        self._say(str(fault))
        self._record.faults.append(fault)
        return inflict(self._fleet, fault, self._meanwhile)

    def _meanwhile(self, fault):
        """A stall lasts until each host has answered, so a request that waits for its end hangs."""
        if fault.kind == "stall Redis":
            with ThreadPoolExecutor(len(HOSTS)) as pool:
                self._record.answers.extend([*pool.map(partial(ask, client=CROWD), self._hosts)])

    def _wait_for(self, *checks, since=None):
        self._record.recoveries += recovery.wait_for(self._fleet, checks, since or time.monotonic())

    def _rejoin(self, spans):
        """Wait until every worker is connected to Redis, and note the outages until then."""
        record, start = self._record, self._counted_at
        self._wait_for(recovery.workers, recovery.redis)
        self._counted_at = time.monotonic()
        counts = {host.name: host.stats()["redis"] for host in self._hosts}
        self._wait_for(recovery.redis)  # in case one of those has only just begun
        end, healed = time.monotonic() + _HANDSHAKE, {}
        for fault, span in spans.items():
            if KINDS[fault.kind] == "Redis":
                hit = fault.hosts if self._fleet.setup.redis == "single" else HOSTS
                healed = dict.fromkeys(hit, span.end)
            if fault.kind in LOSE_DATA:
                record.losses.append(Span(span.start, end))
            if fault.kind == "freeze a worker":
                record.freezes.setdefault(fault.hosts, []).append(Span(span.start, end))
            for name in fault.hosts if fault.kind in REPLACE_WORKERS else ():
                record.replacements.setdefault(name, []).append(Span(span.start, end))
        for name, now in counts.items():
            outages, timeouts = (
                now.get(what, 0) - self._counts[name].get(what, 0)
                for what in ("outages", "timeouts")
            )
            times = outages or int(timeouts > 0)  # either way, the host has decided by itself
            if name in healed:
                record.outages.append(Outage(start, healed[name], end, max(1, times)))
            elif times:  # on a busy machine, Redis can miss redis_timeout with no help from us
                self._say(f"host {name} lost Redis unprovoked")
                record.outages.append(Outage(start, start, end, times, provoked=False))
        self._counts = counts
