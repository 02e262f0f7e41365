"""Builds the Cython core. Everything else about the package is in pyproject.toml.

PYGUARD_DEBUG=1 builds without optimisation, with debug symbols, and with warnings as errors.
"""

import os
import platform
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("_native")
PACKAGE = "pyguard._native"

FLAGS = ["-Wall", "-Wno-sign-compare"]  # Cython compares loop counters with enums
FLAGS += ["-O0", "-g", "-Werror"] if os.environ.get("PYGUARD_DEBUG") else ["-O3", "-g0", "-fno-plt"]
if platform.machine() == "x86_64":
    FLAGS.append("-mcx16")

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "binding": False,
    "cdivision": True,
}


class BuildNative(build_ext):
    def run(self) -> None:
        from Cython.Build import cythonize

        # Cython finds a .pxd by its package's path, so it is given a tree of that shape.
        root = Path(self.build_temp, "cython")
        staged = root.joinpath(*PACKAGE.split("."))
        shutil.copytree(NATIVE, staged, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.so"))
        (staged.parent / "__init__.py").touch()
        self.parallel = self.parallel or os.cpu_count()
        translated = cythonize(
            [str(staged / Path(extension.sources[0]).name) for extension in self.extensions],
            include_path=[str(root)],
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel,
            quiet=True,
        )
        sources = {module.name: module.sources for module in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]
        super().run()


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildNative},
        ext_modules=[
            Extension(
                f"{PACKAGE}.{source.stem}",
                [str(source)],
                depends=[str(header) for header in NATIVE.glob("*.h")],
                extra_compile_args=FLAGS,
            )
            for source in sorted(NATIVE.glob("*.pyx"))
        ],
    )
