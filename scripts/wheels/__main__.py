"""Builds, audits and tests wheels. dist/ gets the sdist, and each Linux wheel that passes.

A run that was stopped carries on where it was: build/wheels/ keeps the tools, the compiled
modules and the tests' results. The macOS wheels stay there, because nothing here can run them.
"""

import argparse
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts.wheels import audit, conda, environments, packing, source, suite, targets, trial
from scripts.wheels.targets import Target
from scripts.wheels.tools import ROOT, Failed, Missing

DIST = ROOT / "dist"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make wheels ARGS=", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="part of a name such as cp311-manylinux_x86_64, with * for anything (default: all)",
    )
    parser.add_argument("--list", action="store_true", help="print the names, and build nothing")
    testing = parser.add_mutually_exclusive_group()
    testing.add_argument("--no-test", action="store_true", help="only build and audit")
    testing.add_argument(
        "--tests",
        choices=suite.SELECTIONS,
        help="which tests to run (default: full, or quick on musl and under emulation)",
    )
    return parser.parse_args()


def make(target: Target, prepared: source.Source, options: argparse.Namespace) -> str:
    """Returns what was done."""
    for stale in DIST.glob(f"*-{target.abi}-{target.system}*_{target.machine}.whl"):
        stale.unlink()
    wheel = packing.build(target, prepared)
    audit.check(target, wheel, list(prepared.modules))
    if reason := "--no-test" if options.no_test else environments.obstacle(target):
        outcome = f"audited, not run: {reason}"
    else:
        # The full tests need gevent, and so zope.interface, which has no wheel for musl.
        is_quick = target.emulated or target.system == "musllinux"
        selection = options.tests or ("quick" if is_quick else "full")
        where = " under QEMU" * target.emulated
        outcome = f"audited; {selection} tests{where}: {trial.test(target, wheel, selection)}"
    if target.system != "macosx":
        shutil.copy(wheel, DIST)
    return outcome


def main() -> None:
    options = parse_arguments()
    chosen = targets.select(options.patterns)
    if options.list:
        print(*chosen, sep="\n")
        return
    if sys.platform != "linux" or targets.HOST not in targets.PROCESSORS:
        raise Missing("`make wheels` needs Linux on x86-64 or arm64.")
    conda.find_micromamba()
    print(f"Translating the core to C, for {len(chosen)} of the wheels", flush=True)
    prepared = source.prepare()
    DIST.mkdir(exist_ok=True)
    shutil.copy(prepared.sdist, DIST)

    def passes(target: Target) -> bool:
        try:
            print(f"{target}: {make(target, prepared, options)}", flush=True)
        except Failed as error:
            print(f"{target}: FAILED: {error}", file=sys.stderr, flush=True)
            return False
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = dict(zip(chosen, pool.map(passes, chosen), strict=True))
    if failed := [str(target) for target, passed in results.items() if not passed]:
        raise Failed(f"{len(failed)} of {len(chosen)} failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
