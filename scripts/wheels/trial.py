"""Installs a wheel on its target's Python and tests it."""

import hashlib
from pathlib import Path

from scripts.wheels import environments, suite
from scripts.wheels.targets import Target
from scripts.wheels.tools import ROOT, WORK, Failed, kept, run

_HERE = Path(__file__).parent
_TIMEOUT = "600"  # seconds for a worker: it may be emulated, and other wheels are being compiled


def test(target: Target, wheel: Path, selection: str) -> str:
    """Returns pytest's last line. What has passed with this wheel and these tests is not rerun."""

    def fill(results: Path) -> None:
        directory = WORK / "environments" / str(target)
        group = "wheel-full" if selection == "full" else "wheel-quick"
        python = environments.create(target, wheel, group, directory)
        run(python, "-I", _HERE / "smoke.py", "--no-compiler", PATH=str(python.parent))
        log = results / "pytest.log"
        try:
            run(python, "-I", suite.__file__, selection, log=log, TEST_TIMEOUT=_TIMEOUT)
        except Failed as error:
            raise Failed(f"{error}\nThe whole output is in {log.relative_to(ROOT)}") from None

    inputs = [wheel, *sorted(_HERE.glob("*.py")), *sorted((ROOT / "tests").rglob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    results = kept(f"tested/{target}-{selection}", fill, digest)
    return (results / "pytest.log").read_text().splitlines()[-1]
