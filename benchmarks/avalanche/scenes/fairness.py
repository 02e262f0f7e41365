"""Who is served when not all can be."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..bench import PLAIN, Bench, Results, Trial
from ..figures import Figure, good_rate, good_share
from ..setups import LOOP, POOL, SYNC, THREADS, Setup
from ..stage import PYGUARD, Deployment
from ..traffic import Arrival, Follow, Outcome, poisson, strangers, visiting

SETUPS = SYNC, THREADS, POOL
REGULARS, HEAVY = range(100, 140), range(200, 205)
CALM, SETTLED, END = 3, 5, 10  # the flood lasts from the first to the last
CALLS = 4  # of a visit

Runs = dict[str, list[Outcome]]


def _each_setup(
    bench: Bench,
    setups: Iterable[Setup],
    load: Callable[[float], Sequence[Arrival]],
    rules: str = "none",
    follow: Follow | None = None,
) -> Iterator[tuple[str, float, Runs]]:
    """For each set-up: its name, its capacity, and what came of ``load(capacity)``."""
    setups, contenders = bench.chosen(setups), bench.contenders(PYGUARD)
    capacities = bench.capacities((each, PLAIN) for each in setups)
    runs = bench.run(
        Trial(Deployment(setup, contender, rules), load(best), follow)
        for setup, best in zip(setups, capacities, strict=True)
        for contender in contenders
    )
    for setup, best in zip(setups, capacities, strict=True):
        yield f"{setup.server},{setup.handler}", best, {each: next(runs) for each in contenders}


def regulars_served(outcomes: Iterable[Outcome], since: float = CALM) -> float:
    return good_share(
        each for each in outcomes if each.arrival.client in REGULARS and each.arrival.due >= since
    )


def _regulars(capacity: float) -> list[Arrival]:
    """Each has been served once before the flood."""
    first = [Arrival(number / 20, client=client) for number, client in enumerate(REGULARS)]
    return first + poisson(capacity / 2, len(first) / 20, END, REGULARS)


def _served(name: str, runs: Runs, least: float) -> Figure:
    shares = {each: regulars_served(run, SETTLED) for each, run in runs.items()}
    note = f"{regulars_served(runs[PYGUARD]):.1f}% with the onset" if PYGUARD in runs else ""
    return Figure(f"{name}: regular clients served", shares, least=least, note=note)


def flood(bench: Bench) -> Results:
    def load(best: float) -> list[Arrival]:
        return _regulars(best) + poisson(10 * best, CALM, END, HEAVY[:1])

    for name, best, runs in _each_setup(bench, [*SETUPS, LOOP], load):
        used = {each: 100 * good_rate(run, SETTLED, END) / best for each, run in runs.items()}
        yield _served(f"flood, {name}", runs, 99)
        yield Figure(f"flood, {name}: capacity used", used, least=88)


def _beside(bench: Bench, scene: str, heavy: Callable[[float], list[Arrival]]) -> Results:
    for name, _, runs in _each_setup(bench, SETUPS, lambda best: _regulars(best) + heavy(best)):
        yield _served(f"{scene}, {name}", runs, 95)


def several(bench: Bench) -> Results:
    return _beside(bench, "several", lambda best: poisson(10 * best, CALM, END, HEAVY))


def slow(bench: Bench) -> Results:
    """Eight requests a second, of a second each, are twice what the workers can do."""
    return _beside(bench, "slow", lambda _: poisson(8, CALM, END, HEAVY[:1], seconds=1))


def invented(bench: Bench) -> Results:
    return _beside(bench, "invented", lambda best: strangers(poisson(10 * best, CALM, END)))


def visits(bench: Bench) -> Results:
    def load(best: float) -> list[Arrival]:
        return strangers(poisson(3 * best / CALLS, 0, END))

    for name, best, runs in _each_setup(bench, SETUPS, load, follow=visiting(CALLS)):
        shares = {}
        for contender, run in runs.items():
            last_calls = [each for each in run if each.arrival.turn == CALLS - 1]
            shares[contender] = 100 * good_rate(last_calls, CALM, END) / (best / CALLS)
        yield Figure(f"visits, {name}: completed, of those that fit", shares, least=85)


def priority(bench: Bench) -> Results:
    """The same clients ask for both paths, so only the priority tells the requests apart."""

    def load(best: float) -> list[Arrival]:
        return poisson(best / 4, 0, 7, path="/urgent") + poisson(10 * best, 1, 7)

    for setup, cap in (THREADS, "3"), (POOL, "12"), (POOL, "auto"):
        for name, _, runs in _each_setup(bench, [setup], load, f"urgent-{cap}"):
            shares = {
                contender: good_share(
                    each for each in run if each.arrival.path == "/urgent" and each.arrival.due >= 1
                )
                for contender, run in runs.items()
            }
            yield Figure(f"priority, {name}, concurrency={cap}: high served", shares, least=99)


def uploader(bench: Bench) -> Results:
    """A client that may send two requests a second sends thirty, each of 1 MB at 20 Mbit/s."""

    def load(best: float) -> list[Arrival]:
        uploads = poisson(30, 0, 6, HEAVY[:1], size=1_000_000, spread=0.4, timeout=2)
        return uploads + strangers(poisson(best / 4, 0, 6))

    for name, _, runs in _each_setup(bench, [SYNC, THREADS, Setup("uwsgi")], load, "limited"):
        shares = {
            contender: good_share(each for each in run if not each.arrival.size)
            for contender, run in runs.items()
        }
        yield Figure(f"uploader, {name}: the others served", shares, least=99)
