import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.processes import run_python
from tests.support.servers import ROOT

pytestmark = pytest.mark.timeout(900)

SOURCES = ["_native", "middleware", "pyguard"]
METADATA = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]

GUARD_AN_APP = """
import pyguard
from pyguard.middleware import WSGIMiddleware

def view(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]

app = WSGIMiddleware(view, pyguard.Guard("api", [pyguard.Rule("all", rate="2/day")], max_keys=10))
for _ in range(3):
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "203.0.113.1"}
    app(environ, lambda status, headers: print(status[:3]))
"""

# Only in the process where pip runs setup.py, and after the imports that would need Windows.
BUILD_AS_IF_ON_WINDOWS = """
import sys
if "_in_process" in sys.orig_argv[1]:
    import setuptools.build_meta, setuptools.command.build_ext
    sys.platform = "win32"
"""


def _run(*command, cwd):
    # Unoptimised, it compiles in a fraction of the time.
    environment = os.environ | {"PYGUARD_DEBUG": "1"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """An unbuilt copy of the working tree, with whatever .gitignore lets through committed."""
    path = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in [*METADATA, ".gitignore"]:
        shutil.copy(ROOT / name, path)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.test"]
    _run("git", "init", cwd=path)
    _run("git", "add", ".", cwd=path)
    _run("git", *author, "commit", "--no-gpg-sign", "--message", "Import", cwd=path)
    return path


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    path = tmp_path_factory.mktemp("sdist")
    _run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", path, cwd=checkout)
    return next(path.iterdir())


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, as pip does to install that."""
    path = tmp_path_factory.mktemp("wheel")
    _run(sys.executable, "-m", "pip", "wheel", *OFFLINE, sdist, cwd=path)
    return next(path.iterdir())


@pytest.fixture(scope="module")
def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_installed_package_guards_an_app(request, tmp_path, source):
    source = request.getfixturevalue(source)
    _run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", "site", source, cwd=tmp_path)
    # -S leaves out the checkout's editable install; the dependencies are found after the package.
    paths = [str(tmp_path / "site"), *(path for path in sys.path if path.endswith("-packages"))]
    code = f"import sys; sys.path += {paths}\n{GUARD_AN_APP}\nprint(pyguard.__file__)"
    result = run_python(code, "-I", "-S", cwd=tmp_path)
    expected = ["200", "200", "429", str(tmp_path / "site/pyguard/__init__.py")]
    assert result.stdout.splitlines() == expected, result.stderr


def test_wheel_is_one_typed_package_with_every_module(wheel, checkout):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    compiled = {name for name in names if name.endswith(".so")}
    expected = {
        f"pyguard/{path.relative_to(checkout)}".replace("pyguard/pyguard/", "pyguard/")
        for source in SOURCES
        for path in (checkout / source).rglob("*")
        if path.is_file() and path.suffix not in (".pyx", ".pxd", ".h", ".pyc")
    }
    assert names - compiled == expected >= {"pyguard/py.typed", "pyguard/_redis/bucket.lua"}
    assert [name.partition(".")[0] for name in compiled] == ["pyguard/_native/core"]


def test_sdist_holds_nothing_generated(sdist):
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".c", ".so", ".pyc"))]


def test_install_on_windows_fails_with_one_sentence(sdist, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BUILD_AS_IF_ON_WINDOWS)
    result = subprocess.run(
        [sys.executable, "-m", "pip", "install", *OFFLINE, "--target", tmp_path / "site", sdist],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "[1 lines of output]" in result.stderr
    assert "does not run on Windows: install it in WSL or in a Linux container." in result.stderr


def test_importing_an_unbuilt_checkout_says_how_to_build(checkout):
    result = run_python("import pyguard", "-B", "-S", cwd=checkout)
    assert "ImportError: pyguard's compiled core is not built" in result.stderr
    assert "make build" in result.stderr


def test_making_a_guard_imports_no_heavy_dependency_and_starts_no_thread():
    code = """
import os, sys
print(*{"redis", "kazoo", "psutil", "werkzeug"} & set(sys.modules))
print(len(os.listdir("/proc/self/task")))
"""
    start = "import pyguard; pyguard.Guard('api', [pyguard.Rule('all', rate='2/day')])"
    result = run_python(start + code)
    assert result.stdout == "\n1\n", result.stderr
