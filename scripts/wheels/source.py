"""What all wheels share: the sdist, and from it the Python files, the metadata and the C."""

import contextlib
import os
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import setup
from scripts.wheels.tools import WORK, emptied, run_module


@dataclass(frozen=True)
class Source:
    sdist: Path
    directory: Path  # the sdist, unpacked
    portable: Path  # a wheel's contents, less the compiled modules
    modules: dict[str, Path]  # the C file of each


def prepare() -> Source:
    """Only modules whose Cython files have changed since the last run are translated again."""
    work = emptied(WORK / "source")
    run_module("build", "--sdist", "--no-isolation", "--outdir", work)
    (sdist,) = work.glob("*.tar.gz")
    run_module("twine", "check", "--strict", sdist)
    with tarfile.open(sdist) as archive:
        archive.extractall(work, filter="data")
    directory = shutil.move(work / sdist.name.removesuffix(".tar.gz"), work / "unpacked")
    portable = emptied(work / "portable")
    run_module("setup", "build_py", "--build-lib", portable, cwd=directory)
    run_module("setup", "dist_info", "--output-dir", portable, cwd=directory)
    with contextlib.chdir(directory):
        modules = setup.translate(WORK / "translated", os.cpu_count())
    return Source(sdist, directory, portable, modules)
