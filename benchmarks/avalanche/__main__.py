"""Runs the scenes, and prints each figure beside its target. Exits with 1 if one is missed."""

import argparse
import math
import resource
import signal
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from tests.support.proxy import Proxy
from tests.support.redis import RedisServer

from .bench import Bench
from .chart import Plot, draw
from .figures import Figure
from .scenes import SCENES, named
from .setups import EVERY, words_of
from .stage import CONTENDERS, ROOT

PICTURE = ROOT / "docs" / "avalanche.svg"
WORDS = words_of(EVERY) | {"tls"}
NAME_WIDTH = 62


def show(value: float | None, unit: str) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "never" if math.isinf(value) else f"{value:.{2 if 0 < value < 0.5 else 1}f} {unit}"


def row(figure: Figure) -> str:
    bounds = ((">=", figure.least), ("<=", figure.most))
    target = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if math.isfinite(bound))
    values = "".join(f"{show(figure.values.get(each), figure.unit):>14}" for each in CONTENDERS)
    verdict = "" if figure.is_met else "MISSED"
    return f"{figure.name:<{NAME_WIDTH}}{values}   {target:<7} {verdict:<6}  {figure.note}".rstrip()


def words(text: str) -> set[str]:
    if unknown := set(text.split(",")) - WORDS:
        known = ", ".join(sorted(WORDS))
        raise argparse.ArgumentTypeError(f"no set-up is {min(unknown)!r}; the words are {known}")
    return set(text.split(","))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.avalanche", description=__doc__)
    add = parser.add_argument
    add("scenes", nargs="*", help=f"of {', '.join(SCENES)}; chain for all chain-*; default all")
    add("--only", choices=CONTENDERS, action="append", default=[], help="a contender")
    add("--where", type=words, action="append", default=[], help="such as uvicorn,unix,django")
    add("--load", type=int, choices=(3, 10), help="times the capacity; default both")
    add("--all", action="store_true", help="every set-up, in place of a sample")
    add("--seed", type=int, default=0, help="picks the sample")
    add("--jobs", type=int, default=3, help="the most services under load at once; default 3")
    add("--verbose", action="store_true", help="each run's statuses, and the end of its log")
    add("--picture", type=Path, help="default docs/avalanche.svg, if all run")
    options = parser.parse_args()
    if unknown := {word for word in options.scenes if not named(word)}:
        parser.error(f"no scene {', '.join(sorted(unknown))}; there are {', '.join(SCENES)}")
    options.scenes = [name for word in options.scenes for name in named(word)]
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main() -> int:
    options, start = parse(), time.monotonic()
    # A swamped server holds thousands of connections.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    plots, met = [], []
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(RedisServer()))

        @cache
        def redis(away: float) -> str:
            if not away:
                return str(server().url)
            proxy = stack.enter_context(Proxy(server().address))
            proxy.delay = away
            return f"redis://127.0.0.1:{proxy.port}"

        bench = Bench(
            redis,
            only=options.only,
            filters=options.where,
            loads=[options.load] if options.load else (3, 10),
            everything=options.all,
            seed=options.seed,
            jobs=options.jobs,
            verbose=options.verbose,
        )
        print(" " * NAME_WIDTH + "".join(f"{each:>14}" for each in CONTENDERS) + "   target")
        for name in options.scenes or SCENES:
            for result in SCENES[name](bench):
                if isinstance(result, Plot):
                    plots.append(result)
                else:
                    print(row(result), flush=True)
                    met.append(result.is_met)
    print(f"{met.count(False)} of {len(met)} missed, in {time.monotonic() - start:.0f} s.")
    is_partial = options.scenes or options.only or options.where
    picture = options.picture or (None if is_partial else PICTURE)
    if picture and plots:
        picture.write_text(draw(plots))
        print(f"The picture is in {picture}.")
    return 0 if met and all(met) else 1


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
