"""Runs the scan service under random faults, and exits with 1 if it broke a promise."""

import argparse
import pickle
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.fleet import start_fleet
from tests.soak.run import Run
from tests.soak.schedule import USUAL, elder
from tests.soak.setups import SETUPS
from tests.soak.verdicts import judge

_MAX_SHOWN = 10


def report(record):
    """Prints the verdicts, and says whether all of them passed."""
    unprovoked = sum(not outage.provoked for outage in record.outages)
    print(f"\n{len(record.faults)} faults. A host lost Redis {len(record.outages)} times", end="")
    print(f", {unprovoked} of them unprovoked.\n")
    verdicts = judge(record)
    for name, (figures, violations) in verdicts.items():
        print(f"{name:<29}{'FAILED' if violations else 'ok':<8}{figures}")
        for violation in violations[:_MAX_SHOWN]:
            print(f"    {violation}")
    return not any(verdict.violations for verdict in verdicts.values())


def main():
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="in all; default 600")
    parser.add_argument("--setup", action="append", choices=SETUPS, help="default: each in turn")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the faults")
    parser.add_argument("--redis-timeout", default="1s", help="default 1s, for a shared machine")
    options = parser.parse_args()
    directory, began = Path(tempfile.mkdtemp(prefix="pyguard-soak-")), time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:6.1f}  {text}\n", end="", flush=True)

    print(f"Seed {options.seed}. Host {elder(options.seed)} keeps its workers throughout.")
    print(f"Logs are in {directory}, and stay there unless the run passes.\n", flush=True)
    names, failed = options.setup or list(SETUPS), []
    for done, name in enumerate(names):
        say(f"Set-up {name}, on {', '.join(SETUPS[name].servers)}")
        with start_fleet(SETUPS[name], directory / name, options.redis_timeout) as fleet:
            share = (began + options.seconds - time.monotonic()) / (len(names) - done)
            record = Run(fleet, say).soak(options.seed, USUAL, share)
        (directory / name / "record.pickle").write_bytes(pickle.dumps(record))
        if not report(record):
            failed.append(name)
        print()
    if failed:
        print(f"FAILED: {', '.join(failed)}")
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
