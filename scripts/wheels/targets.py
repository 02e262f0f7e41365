"""The wheels that can be built, and their names."""

import platform
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product

from scripts.wheels.tools import Failed

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
SYSTEMS = ("manylinux", "musllinux", "macosx")
PROCESSORS = ("aarch64", "x86_64")
HOST = platform.machine()

# The oldest of each system that the wheels load on.
GLIBC = "2.17"
MUSL = "1.2"
MACOS = "11.0"


@dataclass(frozen=True)
class Target:
    python: str
    system: str
    processor: str

    def __str__(self) -> str:
        """As cibuildwheel names it: cp311-manylinux_x86_64."""
        return f"{self.abi}-{self.system}_{self.machine}"

    @property
    def abi(self) -> str:
        return "cp" + self.python.replace(".", "")

    @property
    def machine(self) -> str:
        """The processor, as its system calls it."""
        apple = self.system == "macosx" and self.processor == "aarch64"
        return "arm64" if apple else self.processor

    @property
    def emulated(self) -> bool:
        return self.processor != HOST

    @property
    def platform_tags(self) -> list[str]:
        oldest = {"manylinux": GLIBC, "musllinux": MUSL, "macosx": MACOS}[self.system]
        tags = [f"{self.system}_{oldest.replace('.', '_')}_{self.machine}"]
        if self.system == "manylinux":  # the older name of glibc 2.17's tag
            tags.append(f"manylinux2014_{self.machine}")
        return tags

    @property
    def zig_target(self) -> str:
        system = {
            "manylinux": f"linux-gnu.{GLIBC}",
            "musllinux": "linux-musl",
            "macosx": f"macos.{MACOS}",
        }
        return f"{self.processor}-{system[self.system]}"

    @property
    def module_suffix(self) -> str:
        system = {
            "manylinux": f"{self.processor}-linux-gnu",
            "musllinux": f"{self.processor}-linux-musl",
            "macosx": "darwin",
        }
        return f".cpython-{self.abi[2:]}-{system[self.system]}.so"


def _urgency(target: Target) -> tuple[bool, bool, str, str, bool]:
    """The oldest and newest Python come first: a fault is likeliest to show on one of those."""
    between = target.python in PYTHONS[1:-1]
    return target.system == "macosx", between, target.system, target.python, target.emulated


TARGETS = sorted((Target(*each) for each in product(PYTHONS, SYSTEMS, PROCESSORS)), key=_urgency)


def select(patterns: list[str]) -> list[Target]:
    """Those whose names contain a pattern, in the order of the patterns. All if there is none."""
    chosen = []
    for pattern in patterns or [""]:
        matches = [each for each in TARGETS if fnmatchcase(str(each), f"*{pattern.lower()}*")]
        if not matches:
            raise Failed(f'"{pattern}" matches none of: {", ".join(sorted(map(str, TARGETS)))}')
        chosen += matches
    return list(dict.fromkeys(chosen))
