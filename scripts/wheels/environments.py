"""Makes a virtual environment whose Python is a target's: on musl, under QEMU, or both."""

import shutil
import sys
import tomllib
from pathlib import Path

from scripts.wheels import conda, debian, musl
from scripts.wheels.targets import GLIBC, HOST, Target
from scripts.wheels.tools import ROOT, emptied, kept, run, write_launcher

_NEWEST_GLIBC_MINOR = 28  # that the tests' own dependencies may ask for, where nothing is emulated


def obstacle(target: Target) -> str | None:
    """Why the target's wheel cannot run on a Linux machine."""
    if target.system == "macosx":
        return "it needs macOS"
    if target.system == "musllinux" and target.python not in musl.RELEASES:
        return f"no Debian release has CPython {target.python}'s source, to build it for musl"
    return None


def create(target: Target, wheel: Path, group: str, directory: Path) -> Path:
    """Installs the wheel, its dependencies and a dependency group. Returns the `python`."""
    site = emptied(directory) / f"lib/python{target.python}/site-packages"
    _install(target, site, "--no-deps", wheel)
    (site / "dependencies.pth").write_text(f"{_dependencies(target, group)}\n")
    python = directory / "bin/python"
    if target.system == "musllinux":
        prefix = musl.python(target)
        command = [*musl.loader(target), "--argv0", python]
        if target.emulated:
            command.insert(0, _qemu(target))
    else:
        prefix = conda.python(target.python, target.processor)
        command = []
        if target.emulated:
            command = [_qemu(target), "-L", conda.oldest_glibc(target.processor), "-0", python]
    (directory / "pyvenv.cfg").write_text(f"home = {prefix / 'bin'}\n")
    program = prefix / f"bin/python{target.python}"
    if command:  # the tests start sys.executable, so that must be the launcher
        return write_launcher(python, *command, program)
    python.parent.mkdir()
    python.symlink_to(program)
    return python


def _qemu(target: Target) -> Path:
    """Debian's is linked statically. An older one on PATH might not share atomics across forks."""
    return debian.package("qemu-user", HOST) / f"usr/bin/qemu-{target.processor}"


def _dependencies(target: Target, group: str) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["project"]["dependencies"]
    groups = {name: each for name, each in project["dependency-groups"].items() if "wheel-" in name}

    def fill(directory: Path) -> None:
        _install(target, directory, "--group", group, *needed)

    return kept(f"dependencies/{target}-{group}", fill, (needed, groups))


def _install(target: Target, directory: Path, *arguments: str | Path) -> None:
    """By this machine's Python of that version, which is quicker than an emulated one."""
    if target.system == "musllinux":
        tags = [f"musllinux_1_{minor}_{target.processor}" for minor in (2, 1)]
    else:
        oldest = int(GLIBC.partition(".")[2])
        minors = range(oldest if target.emulated else _NEWEST_GLIBC_MINOR, 4, -1)
        tags = [f"manylinux_2_{minor}_{target.processor}" for minor in minors]
        tags.append(f"manylinux2014_{target.processor}")
    native = conda.python(target.python, HOST) / "bin/python"
    run(
        *(sys.executable, "-m", "pip", "--python", native, "install", "--target", directory),
        *("--only-binary", ":all:", *(f"--platform={tag}" for tag in tags), *arguments),
    )
    shutil.rmtree(directory / "bin", ignore_errors=True)  # they would start the wrong Python
