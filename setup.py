"""Builds the Cython core and lists the packages. Everything else is in pyproject.toml.

PYGUARD_DEBUG=1 builds without optimisation, with debug symbols, and with warnings as errors.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

if sys.platform == "win32":
    sys.exit("pyguard does not run on Windows: install it in WSL or in a Linux container.")

NATIVE = Path("_native")
PACKAGE = "pyguard._native"
CORE = f"{PACKAGE}.core"  # the one library that holds every compiled module
FOLDERS = {"pyguard": "pyguard", PACKAGE: str(NATIVE), "pyguard.middleware": "middleware"}
DEBUG = bool(os.environ.get("PYGUARD_DEBUG"))

FLAGS = ["-Wall", "-Wno-sign-compare"]  # Cython compares loop counters with enums
FLAGS += ["-O0", "-g", "-Werror"] if DEBUG else ["-O3", "-g0"]
# The compiler is asked about these, since CC or ARCHFLAGS may aim it at another processor than
# this one. x86-64 needs the first for its 16-byte swap, except on macOS, where it is the default.
FLAGS_IF_TAKEN = ["-mcx16", "-fno-plt"]

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "binding": False,
    "cdivision": True,
}


def translate(directory: Path, jobs: int | None) -> dict[str, Path]:
    """Turns the core into C, which suits every platform. Returns each module's C file."""
    from Cython.Build import cythonize

    # Cython finds a .pxd by its package's path, so it is given a tree of that shape.
    root = directory / "cython"
    staged = root.joinpath(*PACKAGE.split("."))
    shutil.rmtree(staged, ignore_errors=True)
    shutil.copytree(NATIVE, staged, ignore=shutil.ignore_patterns("*.so"))
    (staged.parent / "__init__.py").touch()
    translated = cythonize(
        [str(source) for source in sorted(staged.glob("*/*.pyx"))],
        build_dir=str(directory / "c"),
        include_path=[str(root)],
        compiler_directives=DIRECTIVES,
        nthreads=jobs,
        quiet=True,
    )
    return {module.name: Path(module.sources[0]) for module in translated}


class BuildNative(build_ext):
    def run(self) -> None:
        if self.inplace:  # pip would build in a new directory, and so compile everything again
            kept = f"build/{sysconfig.get_config_var('SOABI')}{'-debug' * DEBUG}"
            self.build_temp = self.build_lib = kept
        self.parallel = self.parallel or os.cpu_count()
        super().run()

    def build_extension(self, core: Extension) -> None:
        """Setuptools would compile a library's files one at a time, and all if any had changed."""
        sources = translate(Path(self.build_temp), self.parallel).values()
        flags = FLAGS + [flag for flag in FLAGS_IF_TAKEN if self._takes(flag)]
        headers = list(NATIVE.glob("base/*.h"))

        def compile_module(source: Path) -> str:
            (built,) = self.compiler.object_filenames([str(source)], output_dir=self.build_temp)
            if self.force or newer_group([source, *headers], built):
                self.compiler.compile(
                    [str(source)],
                    self.build_temp,
                    include_dirs=[str(NATIVE / "base")],
                    extra_postargs=flags,
                )
            return built

        with ThreadPoolExecutor(self.parallel) as pool:
            core.extra_objects = core.depends = list(pool.map(compile_module, sources))
        super().build_extension(core)

    def _takes(self, flag: str) -> bool:
        source = Path(self.build_temp, "probe.c")
        source.write_text("extern int probe;\n")
        command = [*self.compiler.compiler_so, "-c", source, "-o", source.with_suffix(".o"), flag]
        result = subprocess.run(command, capture_output=True)
        # Clang only warns of a flag that means nothing for its target.
        return result.returncode == 0 and flag.encode() not in result.stderr


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildNative},
        package_dir=FOLDERS,
        packages=[
            name
            for package, folder in FOLDERS.items()
            for name in (package, *(f"{package}.{inner}" for inner in find_packages(folder)))
        ],
        ext_modules=[Extension(CORE, sources=[])],
    )
