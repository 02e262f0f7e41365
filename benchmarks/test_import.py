"""The time that an import takes in a new interpreter."""

import shutil
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import pyguard
import pyguard._native
from benchmarks.report import Row

ROWS = [
    Row("import pyguard, against limits", "import pyguard", "import limits", unit="ms"),
    Row("import pyguard, against token-bucket", "import pyguard", "import token_bucket", unit="ms"),
]

# Run with -S: an editable install's start-up hook would import part of the standard library early.
PROGRAM = """
import site, sys, time
sys.path += sys.argv[2:]
started = time.perf_counter()
__import__(sys.argv[1])
print(time.perf_counter() - started)
"""


@pytest.mark.parametrize("module", ["pyguard", "limits", "token_bucket"])
def test_import(figures, tmp_path, module):
    for package in (pyguard, pyguard._native):  # laid out as in the wheel
        shutil.copytree(
            Path(package.__file__).parent,
            tmp_path.joinpath(*package.__name__.split(".")),
            dirs_exist_ok=True,
        )
    command = [sys.executable, "-I", "-S", "-c", PROGRAM, module]
    command += [tmp_path, sysconfig.get_path("purelib")]
    _, *times = [float(subprocess.check_output(command)) for _ in range(12)]  # the first compiles
    figures[f"import {module}"] = statistics.median(times)
