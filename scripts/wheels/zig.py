"""Compiles C for any target with Zig's Clang, which has the headers of glibc, musl and macOS."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import setup
from scripts.wheels import conda
from scripts.wheels.source import Source
from scripts.wheels.targets import Target
from scripts.wheels.tools import WORK, run

_PATCHELF = Path(sysconfig.get_path("scripts"), "patchelf")


def home() -> Path:
    return Path(str(files("ziglang")))


def command(tool: str) -> list[str]:
    """Zig's cache makes an unchanged file cheap to compile again."""
    caches = [f"ZIG_{kind}_CACHE_DIR={WORK / 'zig'}" for kind in ("GLOBAL", "LOCAL")]
    return ["env", *caches, str(home() / "zig"), tool]


def compiler(target: Target) -> list[str]:
    return [*command("cc"), "-target", target.zig_target]


def _flags(target: Target) -> list[str]:
    # Setuptools would take these from CPython's own build.
    flags = ["-shared", "-fPIC", "-fwrapv", "-DNDEBUG", *setup.FLAGS, "-s"]
    if target.system == "macosx":
        return [*flags, "-undefined", "dynamic_lookup"]
    return [*flags, "-fno-plt", *["-mcx16"] * (target.processor == "x86_64")]


def compile_core(target: Target, source: Source, tree: Path) -> None:
    """Puts each compiled module in its place under the tree."""
    headers = conda.built_against(target) / f"include/python{target.python}"
    includes = [f"-I{headers}", f"-I{source.directory / setup.NATIVE / 'base'}"]

    def compile_module(name: str) -> None:
        output = tree / (name.replace(".", "/") + target.module_suffix)
        run(*compiler(target), *_flags(target), *includes, source.modules[name], "-o", output)
        if target.system == "musllinux":  # musl answers to either name; the standard has this one
            standard = f"libc.musl-{target.processor}.so.1"
            run(_PATCHELF, "--replace-needed", "libc.so", standard, output)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_module, source.modules))
