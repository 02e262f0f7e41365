"""Builds a CPython for musl, on which the musllinux wheels are tested. conda-forge has none."""

import os
import shutil
from pathlib import Path

from scripts.wheels import conda, debian, zig
from scripts.wheels.targets import HOST, Target
from scripts.wheels.tools import emptied, kept, run, write_launcher

# The release of Debian that has each version's source. None has 3.12 or 3.14.
RELEASES = {"3.11": "bookworm", "3.13": "trixie"}

_SHIM = Path(__file__).with_name("glibc_names.c")
_FLAGS = ["-dynamic", "-Wno-date-time"]
# This is how 3.11 asks for the compiler's header directories. Zig would name this machine's.
_HIDE_HOST_HEADERS = 'case "$*" in *" -E -v -") exit 1;; esac; exec "$@"'
_THREAD_STACK = 2 << 20  # musl's default of 128 KiB is too small for CPython


def loader(target: Target) -> list[str | Path]:
    """A command that runs a program for musl, on a machine where that is not installed."""

    def fill(directory: Path) -> None:
        run(*zig.compiler(target), "-shared", "-O1", _SHIM, "-o", directory / "shim.so")
        (directory / "ld-linux-aarch64.so.1").symlink_to("shim.so")  # the libraries ask for it

    shim = kept(f"musl/shim-{target.processor}", fill, _SHIM.read_text())
    (musl,) = debian.package("musl", target.processor).glob("usr/lib/*-linux-musl/libc.so")
    libraries = f"{shim}:{conda.libraries(target.processor) / 'lib'}"
    return [musl, "--library-path", libraries, "--preload", shim / "shim.so"]


def python(target: Target) -> Path:
    """Its prefix."""
    release = RELEASES[target.python]
    name = f"musl/{target.python}-{target.processor}"
    return kept(name, lambda prefix: _build(target, release, prefix), release)


def _build(target: Target, release: str, prefix: Path) -> None:
    source = debian.source(f"python{target.python}", release)
    libraries = conda.libraries(target.processor)
    work = emptied(prefix / "build")
    compiler = ["sh", "-c", _HIDE_HOST_HEADERS, "cc", *zig.compiler(target), *_FLAGS]
    run(
        source / "configure",
        f"--prefix={prefix}",
        f"--host={target.processor}-linux-musl",
        f"--build={HOST}-cross-linux-musl",  # 3.11 names its modules after this one's C library
        f"--with-build-python={conda.python(target.python, HOST) / 'bin/python'}",
        f"--with-openssl={libraries}",
        *("--without-ensurepip", "--with-pkg-config=no", "--disable-test-modules"),
        *("--enable-ipv6", "ac_cv_buggy_getaddrinfo=no"),
        *("ac_cv_file__dev_ptmx=yes", "ac_cv_file__dev_ptc=no"),
        f"CC={write_launcher(work / 'cc', *compiler)}",
        # 3.13 knows musl by this macro of its stdarg.h, and Zig has its own.
        f"CPP={work / 'cc'} -E -D__DEFINED_va_list",
        f"AR={write_launcher(work / 'ar', *zig.command('ar'))}",
        "READELF=true",
        "OPT=-O1 -g0 -fwrapv -DNDEBUG -fno-sanitize=undefined",
        f"CPPFLAGS=-I{libraries / 'include'} -DTHREAD_STACK_SIZE={_THREAD_STACK}",
        f"LDFLAGS=-L{libraries / 'lib'} -s",
        cwd=work,
    )
    run("make", f"-j{os.cpu_count()}", cwd=work)
    _install(target, source, work, prefix)
    shutil.rmtree(work)


def _install(target: Target, source: Path, work: Path, prefix: Path) -> None:
    """`make install` takes minutes, to byte-compile the whole library three times."""
    library = prefix / f"lib/python{target.python}"
    shutil.copytree(source / "Lib", library, ignore=shutil.ignore_patterns("test", "idlelib"))
    shutil.copytree(work / (work / "pybuilddir.txt").read_text().strip(), library / "lib-dynload")
    (prefix / "bin").mkdir()
    shutil.copy(work / "python", prefix / f"bin/python{target.python}")
