"""Unpacks Debian's packages, of any release and processor. It needs no root."""

import getpass
import os
import tarfile
from pathlib import Path

from scripts.wheels.tools import Missing, kept, need, run

STABLE = "trixie"
_ARCHITECTURES = {"aarch64": "arm64", "x86_64": "amd64"}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_PURPOSE = "to get QEMU, musl and CPython's source, which the tests need (or pass --no-test)"

# The machine's own sources and lists, and its hooks for them, are left alone.
_SETTINGS = """
Dir::Etc::SourceList "{here}/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "{here}/lists";
Dir::State::status "/dev/null";
Dir::Cache "{here}";
Debug::NoLocking "true";
Acquire::Languages "none";
APT::Architectures {{ "arm64"; "amd64"; }};
APT::Sandbox::User "{user}";
APT::Update::Error-Mode "any";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def _mirror(apt: str) -> str:
    if named := os.environ.get("DEBIAN_MIRROR"):
        return named
    for address in run(apt, "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split():
        if address.endswith("/debian/"):
            return address
    raise Missing(f"`make wheels` needs the URL of a Debian mirror in DEBIAN_MIRROR, {_PURPOSE}.")


def _download(directory: Path, kind: str, release: str, *request: str) -> None:
    """The lists are read afresh each time, since a mirror drops the versions that old ones name."""
    apt = need("apt-get", _PURPOSE)
    if not _KEYRING.exists():
        raise Missing(f"`make wheels` needs the package debian-archive-keyring, {_PURPOSE}.")
    here = directory / "apt"
    (here / "lists/partial").mkdir(parents=True)
    line = f"{kind} [signed-by={_KEYRING}] {_mirror(apt)} {release} main\n"
    (here / "sources.list").write_text(line)
    (here / "conf").write_text(_SETTINGS.format(here=here, user=getpass.getuser()))
    run(apt, "-c", here / "conf", "-qq", "update")
    run(apt, "-c", here / "conf", "-qq", *request, cwd=directory)


def package(name: str, processor: str) -> Path:
    """A root directory that holds its files, without those of its dependencies."""

    def fill(directory: Path) -> None:
        _download(directory, "deb", STABLE, "download", f"{name}:{_ARCHITECTURES[processor]}")
        run("dpkg-deb", "--extract", *directory.glob("*.deb"), directory / "root")

    return kept(f"debian/{name}-{processor}", fill, STABLE) / "root"


def source(name: str, release: str) -> Path:
    """Its source as its makers released it, without Debian's patches."""

    def fill(directory: Path) -> None:
        _download(directory, "deb-src", release, "source", "--download-only", name)
        with tarfile.open(next(directory.glob("*.orig.tar.?z"))) as archive:
            archive.extractall(directory / "source", filter="data")

    (tree,) = kept(f"debian/{name}-source", fill, release).glob("source/*")
    return tree
