"""Checks, without running a wheel, that it would load on the oldest system that its tag names."""

import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import setup
from scripts.wheels import binaries, conda, zig
from scripts.wheels.binaries import Binary
from scripts.wheels.targets import Target
from scripts.wheels.tools import Failed, run_module

_GLIBC = ["libc.so.6", "libm.so.6", "libpthread.so.0"]

# Without its instruction, a compiler makes the 16-byte swap with a lock that is private to one
# process, and workers would corrupt the memory that they share.
_WIDE_SWAP = {
    "x86_64": re.compile(rb"\xf0[\x48-\x4f]\x0f\xc7"),  # lock cmpxchg16b
    # ldaxp or caspal, at a multiple of four bytes
    "aarch64": re.compile(rb"(?s)\A(?:....)*?(?:..\x7f\xc8|.[\xfc-\xff][\x60-\x7f]\x48)"),
}


def check(target: Target, wheel: Path, names: list[str]) -> None:
    """The names are those of the modules that it must hold."""
    run_module("twine", "check", "--strict", wheel)
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as directory:
        modules = {
            path: binaries.read(Path(archive.extract(path, directory)))
            for path in archive.namelist()
            if path.endswith(".so")
        }
    found = [*faults(target, modules, names, _provided(target)), *_policy_faults(target, wheel)]
    if found:
        raise Failed("\n".join([f"the audit of {wheel.name} found:", *found[:20]]))


def faults(
    target: Target, modules: dict[str, Binary], names: list[str], provided: set[str]
) -> Iterator[str]:
    """`provided` has the symbols of the target's CPython and C library."""
    libraries = {
        "manylinux": {*_GLIBC},
        "musllinux": {f"libc.musl-{target.processor}.so.1"},
        "macosx": {"/usr/lib/libSystem.B.dylib"},
    }[target.system]
    path = setup.CORE.replace(".", "/") + target.module_suffix
    if (core := modules.get(path)) is None:
        yield f"{path} is missing"
        return
    if core.processor != target.processor:
        yield f"{path} is for {core.processor}"
    for name in names:
        if f"PyInit_{name.rpartition('.')[2]}" not in core.exports:
            yield f"{name} has no entry point"
    if needed := (core.libraries - libraries) | (core.imports - provided):
        yield f"{path} needs {', '.join(sorted(needed))}"
    if not _WIDE_SWAP[target.processor].search(core.code):
        yield f"{path} lacks the instruction for a 16-byte compare-and-swap"


def _provided(target: Target) -> set[str]:
    python = binaries.read(conda.built_against(target) / f"bin/python{target.python}")
    symbols = {name for name in python.exports if name.lstrip("_").startswith("Py")}
    if target.system == "manylinux":
        directory = conda.oldest_glibc(target.processor) / "lib64"
        return symbols.union(*(binaries.read(directory / name).exports for name in _GLIBC))
    if target.system == "musllinux":
        listing = (zig.home() / "lib/libc/musl/libc.S").read_text()
        return symbols.union(re.findall(r"^(\w+):$", listing, re.M))
    listing = (zig.home() / "lib/libc/darwin/libSystem.tbd").read_text()
    return symbols.union(re.findall(r"\b_([\w$]+)", listing), ["dyld_stub_binder"])


def _policy_faults(target: Target, wheel: Path) -> Iterator[str]:
    """auditwheel's verdict. It names the oldest policy that the wheel meets."""
    if target.system == "macosx":
        return
    output = run_module("auditwheel", "show", "--json", wheel)
    met = json.loads(output[output.index("{") :])["overall_tag"]
    if met != target.platform_tags[0]:
        yield f"auditwheel finds it fit for {met}"
