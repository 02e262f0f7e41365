"""Runs the scan service, sends it traffic, and prints what comes back: ``make demo``."""

import hashlib
import json
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from .engine import SIGNATURE
from .servers import Reply, Server, gunicorn

WORKERS = 6
KNOWN_HASH = hashlib.sha256(SIGNATURE).hexdigest()


def say(text: str) -> None:
    # One write, because the workers print to the same place.
    print(text + "\n", end="", flush=True)


def tally(replies: Iterable[Reply]) -> str:
    statuses = Counter(reply.status for reply in replies)
    return ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items()))


def describe(reply: Reply) -> str:
    text = reply.body.get("verdict") or reply.body.get("detail") or reply.body["error"]
    return f"{reply.status} after {reply.seconds * 1000:,.0f} ms: {text}"


def log_in(service: Server, name: str, password: str) -> Reply:
    return service.ask("POST", "/login", f"name={name}&password={password}".encode())


def submit_job(service: Server, key: str) -> Reply:
    return service.ask("POST", "/jobs", uuid.uuid4().bytes, key=key)


def await_jobs(service: Server, engine: Server, jobs: Iterable[Reply]) -> None:
    """Look each accepted job's hash up, until it has a verdict."""
    deadline, verdicts = time.monotonic() + 60, Counter()
    for path in [
        f"/scan/realtime?sha256={job.body['sha256']}" for job in jobs if job.status == 202
    ]:
        verdict = "unknown"
        while verdict == "unknown":
            if time.monotonic() > deadline:
                sys.exit("A job has no verdict.")
            time.sleep(0.1)
            verdict = service.ask("GET", path, device=uuid.uuid4().hex).body.get("verdict", verdict)
        verdicts[verdict] += 1
    most = engine.ask("GET", "/counts").body["most_scans"]
    say(f"  verdicts: {json.dumps(verdicts)}; most scans in the engine at once: {most}")


class Demo:
    def __init__(self, service: Server, engine: Server, pool: ThreadPoolExecutor) -> None:
        self.service = service
        self.engine = engine
        self.pool = pool

    def realtime(self, device: str = "") -> Reply:
        """From a new device, unless one is named."""
        path = f"/scan/realtime?sha256={KNOWN_HASH}"
        return self.service.ask("GET", path, device=device or uuid.uuid4().hex)

    def full(self, sample: bytes) -> Reply:
        return self.service.ask("POST", "/scan/full", sample, device=uuid.uuid4().hex)

    def tell_engine(self, mode: str) -> None:
        self.engine.ask("PUT", f"/mode/{mode}")
        say(f"  The engine is told to {mode}.")

    def engine_count(self, name: str) -> int:
        return self.engine.ask("GET", "/counts").body[name]

    def breaker_state(self) -> str:
        return self.service.ask("GET", "/stats").body["breakers"]["engine"]["state"]

    def scan_while(self, state: str) -> None:
        """Send realtime scans for as long as the breaker stays in this state."""
        for _ in range(20):
            if self.breaker_state() != state:
                return
            say(f"  realtime scan: {describe(self.realtime())}")
            time.sleep(0.25)
        sys.exit(f"The breaker is still {state}.")

    def await_recovery(self) -> None:
        for _ in range(100):
            if self.breaker_state() != "open":
                return
            time.sleep(0.1)
        sys.exit("The breaker is still open.")

    def mend_engine(self) -> None:
        self.tell_engine("work")
        self.await_recovery()
        self.scan_while("half_open")

    def noisy_device(self) -> None:
        say("\n1. A noisy device is limited, and a quiet one is served (a burst of 20 each)")
        noisy, quiet = [], []
        for _ in range(5):
            for _ in range(10):
                noisy += self.pool.map(self.realtime, ["noisy"] * 2)
            quiet.append(self.realtime("quiet"))
        workers = {reply.body["worker"] for reply in noisy if reply.status == 200}
        say(f"  noisy device: {tally(noisy)} (served by {len(workers)} workers, with one bucket)")
        say(f"  quiet device: {tally(quiet)}")
        say("  The noisy device's last answer:")
        for name in ("Retry-After", "RateLimit-Policy", "RateLimit"):
            say(f"    {name}: {noisy[-1].headers[name]}")
        say(f"    {json.dumps(noisy[-1].body)}")

    def full_scans(self) -> None:
        say("\n2. Six full scans at once (two may run, two may wait), with realtime scans between")
        samples = [b"a photo", b"a game with " + SIGNATURE] * 3
        pending = {self.pool.submit(self.full, sample) for sample in samples}
        realtime = []
        while pending:
            realtime.append(self.realtime())
            for scan in [scan for scan in pending if scan.done()]:
                pending.remove(scan)
                say(f"  full scan: {describe(scan.result())}")
            time.sleep(0.05)
        median = statistics.median(reply.seconds for reply in realtime)
        say(f"  realtime scans meanwhile: {tally(realtime)}, median {median * 1000:.0f} ms")
        say(f"  most full scans in the engine at once: {self.engine_count('most_scans')}")

    def failing_engine(self) -> None:
        say("\n3. The engine fails: the breaker opens, probes, and closes")
        self.tell_engine("fail")
        self.scan_while("closed")
        before = self.engine_count("calls")
        replies = [self.realtime() for _ in range(10)]
        reached = self.engine_count("calls") - before
        say(f"  ten more scans: {tally(replies)}; {reached} reached the engine")
        self.await_recovery()
        self.scan_while("half_open")
        self.mend_engine()

    def hung_engine(self) -> None:
        say(f"\n4. The engine hangs: it may hold four of the {WORKERS} workers, and no more")
        self.tell_engine("hang")
        scans = [self.pool.submit(self.realtime) for _ in range(7)]
        for number, scan in enumerate(as_completed(scans)):
            say(f"  realtime scan: {describe(scan.result())}")
            if number == 0:
                health = self.service.ask("GET", "/healthz")
                say(f"  health check: {health.status} after {health.seconds * 1000:,.0f} ms")
        self.scan_while("closed")  # time-outs are failures too
        self.mend_engine()

    def background_jobs(self) -> None:
        say("\n5. Jobs count against a monthly plan. Two may run, and a customer may have four")
        jobs = []
        for name in ("ann", "bob"):
            key = log_in(self.service, name, f"{name}-password").body["api_key"]
            jobs += (own := [submit_job(self.service, key) for _ in range(5)])
            usage = self.service.ask("GET", "/usage", key=key).body
            say(f"  {name} sends five: {tally(own)}; usage: {json.dumps(usage)}")
        await_jobs(self.service, self.engine, jobs)

    def password_guesser(self) -> None:
        say("\n6. An address may get five passwords wrong in an hour. Three tries more ban it")
        guesses = [log_in(self.service, "ann", f"guess-{number}") for number in range(8)]
        say(f"  eight guesses: {tally(guesses)}")
        right = log_in(self.service, "ann", "ann-password")
        say(f"  the right password: {right.status}, Retry-After: {right.headers['Retry-After']}")

    def run(self) -> None:
        self.engine.ask("GET", "/counts")  # until it has started, scans would time out
        self.noisy_device()
        self.full_scans()
        self.failing_engine()
        self.hung_engine()
        self.background_jobs()
        self.password_guesser()
        say("\nguard.stats(), the same from any worker:")
        stats = self.service.ask("GET", "/stats").body
        for kind in ("rules", "breakers", "semaphores"):
            for name, counts in stats[kind].items():
                say(f"  {kind[:-1]} {name}: {json.dumps(counts)}")


def main() -> None:
    with ExitStack() as stack:
        enter = stack.enter_context
        scratch = enter(tempfile.TemporaryDirectory(prefix="pyguard-demo-"))
        pool = enter(ThreadPoolExecutor(8))  # left after the servers, whose end frees its threads
        engine = enter(gunicorn("engine", "--threads=16", scratch=scratch))
        settings = {"ENGINE": engine.address, "PYGUARD_STATE_DIR": scratch}
        options = [f"--workers={WORKERS}", "--preload"]
        service = enter(gunicorn("app", *options, scratch=scratch, **settings))
        say(f"Engine:       http://{engine.address} (pid {engine.pid})")
        say(f"Scan service: http://{service.address} (pid {service.pid}), {WORKERS} workers")
        Demo(service, engine, pool).run()


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    main()
