"""Runs programs, and keeps what they made for the next run."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/wheels"

# A debug build is not for release, and a module path could hide a file that the wheel lacks.
_UNWANTED = ("PYGUARD_DEBUG", "PYTHONPATH", "CFLAGS", "CPPFLAGS", "LDFLAGS", "MAKEFLAGS")


class Failed(Exception):
    pass


class Missing(Failed):
    """This machine lacks a tool."""


def need(program: str, purpose: str) -> str:
    if found := shutil.which(program):
        return found
    raise Missing(f"`make wheels` needs {program} on PATH, {purpose}.")


def run(*command: str | Path, cwd: Path = ROOT, log: Path | None = None, **variables: str) -> str:
    """Returns its output, which a log gets as it comes. An error quotes the last 40 lines."""
    environment = {name: value for name, value in os.environ.items() if name not in _UNWANTED}
    with open(log, "w+b") if log else tempfile.TemporaryFile() as output:
        status = subprocess.call(
            command,
            cwd=cwd,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        output.seek(0)
        text = output.read().decode(errors="replace")
    if status:
        heading = f"exit status {status}: {shlex.join(map(str, command))}"
        raise Failed("\n".join([heading, *text.splitlines()[-40:]]))
    return text


def run_module(*arguments: str | Path, cwd: Path = ROOT, **variables: str) -> str:
    return run(sys.executable, "-m", *arguments, cwd=cwd, **variables)


def emptied(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def kept(name: str, fill: Callable[[Path], object], recipe: object = "") -> Path:
    """The directory of this name. It is filled unless that was finished with the same recipe."""
    directory = WORK / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{directory}.made", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != repr(recipe) or not directory.exists():
            stamp.truncate(0)
            fill(emptied(directory))
            stamp.write(repr(recipe))
    return directory


def write_launcher(path: Path, *command: str | Path) -> Path:
    """A script that runs the command with its own arguments added."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path
