"""Makes a target's wheel. The same source and tools give the same bytes."""

import shutil
from pathlib import Path

from scripts.wheels import zig
from scripts.wheels.source import Source
from scripts.wheels.targets import Target
from scripts.wheels.tools import WORK, emptied, run_module

_EARLIEST_ZIP_DATE = "315532800"


def build(target: Target, source: Source) -> Path:
    work = emptied(WORK / "built" / str(target))
    tree = shutil.copytree(source.portable, work / "tree")
    zig.compile_core(target, source, tree)
    lines = ["Wheel-Version: 1.0", "Generator: scripts.wheels", "Root-Is-Purelib: false"]
    lines += [f"Tag: {target.abi}-{target.abi}-{tag}" for tag in target.platform_tags]
    (metadata,) = tree.glob("*.dist-info")
    (metadata / "WHEEL").write_text("\n".join(lines) + "\n")
    run_module("wheel", "pack", "--dest-dir", work, tree, SOURCE_DATE_EPOCH=_EARLIEST_ZIP_DATE)
    shutil.rmtree(tree)
    (wheel,) = work.glob("*.whl")
    return wheel
