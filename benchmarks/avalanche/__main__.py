"""Runs the scenes, and prints each figure beside its target. Exits with 1 if one is missed."""

import argparse
import math
import signal
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from tests.support.redis import RedisServer

from .chart import Plot, draw
from .scenes import Figure, Scenes
from .stage import CONTENDERS, ROOT

PICTURE = ROOT / "docs" / "avalanche.svg"


def show(value: float | None, unit: str) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "never" if math.isinf(value) else f"{value:.{0 if unit == 'ms' else 1}f} {unit}"


def row(figure: Figure) -> str:
    bounds = ((">=", figure.least), ("<=", figure.most))
    target = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if math.isfinite(bound))
    values = "".join(f"{show(figure.values.get(each), figure.unit):>15}" for each in CONTENDERS)
    return f"{figure.name:<52}{values}   {target}{'' if figure.is_met else '  MISSED'}".rstrip()


def main() -> int:
    with ExitStack() as stack:
        redis = cache(lambda: stack.enter_context(RedisServer()))

        def empty_redis() -> str:
            redis().client.flushall()
            return redis().url

        names = list(Scenes(CONTENDERS, empty_redis).all())
        parser = argparse.ArgumentParser(prog="python -m benchmarks.avalanche", description=__doc__)
        parser.add_argument("scenes", nargs="*", help=f"of {', '.join(names)}; default all")
        parser.add_argument("--only", choices=CONTENDERS, action="append", help="a contender")
        parser.add_argument("--picture", type=Path, help="default docs/avalanche.svg, if all run")
        options = parser.parse_args()
        if unknown := set(options.scenes) - set(names):
            parser.error(f"no scene {', '.join(sorted(unknown))}; there are {', '.join(names)}")
        scenes = Scenes(options.only or CONTENDERS, empty_redis).all()
        print(" " * 52 + "".join(f"{each:>15}" for each in CONTENDERS) + "   target")
        plots, all_met = [], True
        for name in options.scenes or names:
            for result in scenes[name]():
                if isinstance(result, Plot):
                    plots.append(result)
                else:
                    print(row(result), flush=True)
                    all_met &= result.is_met
    picture = options.picture or (None if options.scenes or options.only else PICTURE)
    if picture and plots:
        picture.write_text(draw(plots))
        print(f"The picture is in {picture}.")
    return 0 if all_met else 1


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
