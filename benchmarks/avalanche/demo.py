"""The last part of ``make demo``: one short overload, without pyguard and with it."""

import signal
import sys

from .apps import HANDLER, MAX_WAIT, WORKERS
from .load import DEADLINE, offer, poisson
from .scenes import good_rate
from .stage import BARE, PYGUARD, serve

SECONDS = 4


def main() -> None:
    capacity = WORKERS / HANDLER
    print(f"\n5. An avalanche: {3 * capacity:.0f} requests a second, where {capacity:.0f} fit")
    print(f"  Answers in each second that came within the clients' {DEADLINE * 1000:.0f} ms:")
    for contender, label in (BARE, "bare"), (PYGUARD, f"Overload(max_wait={MAX_WAIT})"):
        with serve("sync", contender) as service:
            outcomes = offer(service.port, poisson(3 * capacity, 0, SECONDS))
        rates = "".join(f"{good_rate(outcomes, each, each + 1):5.0f}" for each in range(SECONDS))
        print(f"  {label:<24}{rates}", flush=True)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    main()
