"""The last part of ``make demo``: an overload, and a client that floods, bare and guarded."""

import signal
import sys

from .apps.common import HANDLER, MAX_WAIT, WORKERS
from .bench import Bench, Trial
from .figures import good_rate
from .scenes.fairness import HEAVY, REGULARS, regulars_served
from .setups import SYNC
from .stage import BARE, PYGUARD, Deployment
from .traffic import DEADLINE, Arrival, Outcome, poisson

SECONDS = 4
CALM = 3
CAPACITY = WORKERS / HANDLER
LABELS = {BARE: "bare", PYGUARD: f"Overload(max_wait={MAX_WAIT})"}


def side_by_side(arrivals: list[Arrival]) -> dict[str, list[Outcome]]:
    trials = [Trial(Deployment(SYNC, contender), arrivals) for contender in LABELS]
    return dict(zip(LABELS.values(), Bench().run(trials, all_at_once=True), strict=True))


def avalanche() -> None:
    print(f"\n5. An avalanche: {3 * CAPACITY:.0f} requests a second, where {CAPACITY:.0f} fit")
    print(f"  Answers in each second that came within the clients' {DEADLINE * 1000:.0f} ms:")
    for label, outcomes in side_by_side(poisson(3 * CAPACITY, 0, SECONDS)).items():
        rates = "".join(f"{good_rate(outcomes, each, each + 1):5.0f}" for each in range(SECONDS))
        print(f"  {label:<24}{rates}", flush=True)


def flood() -> None:
    print(f"\n6. One client floods with {10 * CAPACITY:.0f} requests a second")
    print(f"  The share of {len(REGULARS)} other clients' requests that were answered in time:")
    end = CALM + SECONDS
    regular = poisson(CAPACITY / 2, 0, end, REGULARS)
    runs = side_by_side(regular + poisson(10 * CAPACITY, CALM, end, HEAVY[:1]))
    for label, outcomes in runs.items():
        print(f"  {label:<24}{regulars_served(outcomes, CALM):5.0f}%", flush=True)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    avalanche()
    flood()
