"""Gets CPython, its headers and an old glibc for any processor, from conda-forge."""

from pathlib import Path

from scripts.wheels.targets import GLIBC, MACOS, Target
from scripts.wheels.tools import kept, need, run

_LINUX = {"aarch64": "linux-aarch64", "x86_64": "linux-64"}
_MACOS = {"aarch64": "osx-arm64", "x86_64": "osx-64"}


def find_micromamba() -> str:
    return need("micromamba", "to get each CPython and its headers from conda-forge")


def install(name: str, platform: str, *packages: str) -> Path:
    def fill(prefix: Path) -> None:
        prefix.rmdir()
        run(
            *(find_micromamba(), "create", "--yes", "--quiet", "--no-pyc", "--prefix", prefix),
            *("--override-channels", "--channel", "conda-forge", "--platform", platform, *packages),
            CONDA_OVERRIDE_GLIBC=GLIBC,
            CONDA_OVERRIDE_OSX=MACOS,
        )

    return kept(f"conda/{name}-{platform}", fill, packages)


def python(version: str, processor: str) -> Path:
    """The prefix of a CPython for glibc."""
    return install(version, _LINUX[processor], f"python={version}", "python-gil")


def built_against(target: Target) -> Path:
    """The prefix of a target's CPython. Its ABI is the same on glibc and musl, so they share it."""
    if target.system != "macosx":
        return python(target.python, target.processor)
    packages = f"python={target.python}", "python-gil"
    return install(target.python, _MACOS[target.processor], *packages)


def libraries(processor: str) -> Path:
    """The prefix of the libraries that CPython's ssl, zlib and ctypes need, with headers."""
    return install("libraries", _LINUX[processor], "openssl=3", "zlib", "libffi")


def oldest_glibc(processor: str) -> Path:
    """A root directory that holds it."""
    platform = _LINUX[processor]
    prefix = install("glibc", platform, f"sysroot_{platform}={GLIBC}")
    return prefix / f"{processor}-conda-linux-gnu/sysroot"
