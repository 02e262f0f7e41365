"""Sends logs' requests through a gate in private memory, whose clock is each request's time."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.gate.peek import address_key, keys_of
from pyguard._native.gate.snapshot import find_records
from pyguard._native.http.request import Request
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment
from pyguard._parts import Parts
from pyguard._state.file import private_host
from pyguard.cli.replay.files import LogFile
from pyguard.cli.replay.formats import FORWARDED_FOR, Parser, header_field
from pyguard.cli.replay.logs import Environ, Log
from pyguard.cli.replay.ordering import in_order
from pyguard.cli.replay.rules import Plan, fields_needed, for_the_gate
from pyguard.cli.replay.tally import Tally
from pyguard.cli.replay.times import SECOND, as_date
from pyguard.config.clock import FakeClock
from pyguard.config.keys import environ_key

MAX_CLIENTS = 200_000  # shared by all rates, though each may keep a tenth of it
_OVERRIDES = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
_PROGRESS_EVERY = 5_000  # requests


def _headers(plan: Plan) -> dict[str, str]:
    """The headers that can change a verdict under these rules, and their keys in an environ."""
    fields = {FORWARDED_FOR, header_field(plan.settings.client_header or "X-Forwarded-For")}
    if any(rule._parsed.methods for rule in plan.rules):
        fields.update(map(header_field, _OVERRIDES))
    fields.update(*map(fields_needed, plan.rules))
    return {each: environ_key(name) for each in fields if (name := each.partition(":")[2])}


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Searching the held lines and the clients for cycles would take a tenth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Replay:
    """Call ``run`` once, read the counts, and then ``close``."""

    def __init__(self, plan: Plan, files: Sequence[LogFile], places: Mapping[str, str]) -> None:
        self.plan, headers = plan, _headers(plan)
        self.logs = [Log(file, Parser(headers, places), headers) for file in files]
        self._clock = FakeClock()
        host = private_host(plan.settings.max_keys)
        rules = [for_the_gate(its, partial(self._when, at)) for at, its in enumerate(plan.rules)]
        settings = plan.settings._replace(rules=tuple(rules))
        self.parts = Parts(settings, Store(Attachment(host, self._clock._buffer, True)))
        rates = max(1, sum(len(rule._parsed.rates) for rule in rules))
        most = max(MAX_CLIENTS // rates, MAX_CLIENTS // 10)
        self.tallies = [Tally(rule, most) for rule in plan.rules]
        self._records = find_records(host, "rule", [rule.name for rule in rules])
        self._matched: dict[int, bool] = {}  # for this request: whether its log has the fields
        self._fields: set[str] = set()  # of this request's log
        self.first = self.last = 0  # times
        self.late = self.without_address = self.options = 0
        self.has_fractions = self.has_forwarded = False

    def _when(self, index: int, request: Request) -> bool:
        """The gate asks this once a rule's path and methods have matched."""
        self._matched[index] = found = self.tallies[index].fields <= self._fields
        return found

    @_seldom_collecting()
    def run(self, on_progress: Callable[[], object]) -> None:
        entries = in_order([log.entries(place) for place, log in enumerate(self.logs)])
        for done, (time, place, line, _, environ) in enumerate(entries):
            if done % _PROGRESS_EVERY == 0:
                on_progress()
            if time < self.last:  # counted as of now, it would make a burst that never was
                self.late += 1
                continue
            if not self.first:
                self.first = self.last = time
                self._clock._memory[1] = FakeClock(as_date(time))._memory[1]
            if time > self.last:
                self._clock._memory[0] += (time - self.last) * 1000
                self.last = time
                self.has_fractions |= time % SECOND != 0
            self._decide(environ, place, line)

    def _decide(self, environ: Environ, place: int, line: int) -> None:
        log, matched = self.logs[place], self._matched
        self._fields = log.fields
        matched.clear()
        permit = self.parts.gate.admit(environ, False, None)
        del environ[CONTEXT_KEY]  # it refers back to the environ
        self.has_forwarded |= "HTTP_X_FORWARDED_FOR" in environ
        if not matched:
            return
        keys, address, refusal = keys_of(permit), address_key(permit.request), permit.refusal
        if permit.request.client is None:
            self.without_address += 1
        if environ["REQUEST_METHOD"] == "OPTIONS":
            self.options += 1
        for index, has_fields in matched.items():
            tally = self.tallies[index]
            if not has_fields:
                tally.lacking[place] += 1
                continue
            name = tally.rule.name
            if tally.rule.shadow:  # the permit does not say, but the rule's counter does
                is_refused = self._records[name].counts()[2] > tally.refused
            else:
                is_refused = refusal is not None and refusal.name == name
            its = keys.get(name, [])  # none if it was shed, for a deadline in its headers
            tally.add(its, address, self.last, is_refused, (log.file.name, line))

    def close(self) -> None:
        self.parts.close()
