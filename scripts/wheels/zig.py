"""Compiles C for any target with Zig's Clang, which has the headers of glibc, musl and macOS."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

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
    flags = ["-fPIC", "-fwrapv", "-DNDEBUG", *setup.FLAGS]
    if target.system == "macosx":
        return flags
    return [*flags, "-fno-plt", *["-mcx16"] * (target.processor == "x86_64")]


def compile_core(target: Target, source: Source, tree: Path) -> None:
    """Puts the core's library in its place under the tree."""
    headers = conda.built_against(target) / f"include/python{target.python}"
    includes = [f"-I{headers}", f"-I{source.directory / setup.NATIVE / 'base'}"]
    library = tree / (setup.CORE.replace(".", "/") + target.module_suffix)

    def compile_module(name: str) -> Path:
        output = Path(directory, f"{name}.o")
        run(*compiler(target), *_flags(target), *includes, "-c", source.modules[name], "-o", output)
        return output

    with TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = pool.map(compile_module, source.modules)
        lookup = ["-undefined", "dynamic_lookup"] * (target.system == "macosx")
        run(*compiler(target), "-shared", "-s", *lookup, *objects, "-o", library)
    if target.system == "musllinux":  # musl answers to either name; the standard has this one
        run(_PATCHELF, "--replace-needed", "libc.so", f"libc.musl-{target.processor}.so.1", library)
