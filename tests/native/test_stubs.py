import shutil
import subprocess
import sys
from pathlib import Path

import pyguard
import pyguard._native


def test_stubs_match_the_compiled_modules(tmp_path):
    # mypy cannot follow package-dir, so it is given the stubs as the wheel lays them out.
    native, typed = Path(pyguard._native.__file__).parent, tmp_path / "typed"
    others = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(pyguard.__file__).parent, typed / "pyguard", ignore=others)
    shutil.copytree(native, typed / "pyguard/_native", ignore=others, dirs_exist_ok=True)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {typed}\nignore_errors = True\n")
    modules = [f"pyguard._native.{its.parent.name}.{its.stem}" for its in native.glob("*/*.pyi")]
    # Stubs leave out what only other compiled modules use.
    options = ["--mypy-config-file=mypy.ini", "--ignore-missing-stub", "--ignore-disjoint-bases"]
    # These are made by the core alone, so they have no signature of their own.
    unsigned = ["http.request.Request", "adapters.asgi.SendWrapper"]
    (tmp_path / "allowed").write_text(
        "".join(f"pyguard._native.{its}.__init__\n" for its in unsigned)
    )
    options += ["--allowlist=allowed", "--ignore-unused-allowlist", "--concise"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", *options, *modules],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert modules
    assert result.returncode == 0, result.stdout + result.stderr
