"""What `make wheels` decides: which wheels, what is kept, and what the audit refuses."""

import tomllib
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from pyguard._native.shm import table
from scripts.wheels import audit, binaries, suite, targets, tools
from scripts.wheels.targets import HOST, Target
from scripts.wheels.tools import Failed

NAME = table.__name__


def names(*patterns):
    return [str(target) for target in targets.select(list(patterns))]


def test_every_supported_python_has_four_linux_wheels_and_is_in_the_release_workflow():
    assert len(set(names("linux"))) == 16
    settings = tomllib.loads((tools.ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    assert {name[:5] + "-*" for name in names()} == set(settings["build"])


def test_patterns_select_in_their_order_and_each_wheel_once():
    assert names("CP314-musl*x86", "cp311-macosx_arm64", "cp314-musllinux_x86_64") == [
        "cp314-musllinux_x86_64",
        "cp311-macosx_arm64",
    ]


def test_pattern_that_matches_nothing_lists_the_names():
    with pytest.raises(Failed, match=r'"cp310" matches none of: cp311-macosx_arm64, '):
        names("cp310")


def test_selections_name_tests_that_exist():
    listed = [*suite.LEFT_OUT, *(path for each in suite.SELECTIONS.values() for path in each)]
    assert [path for path in listed if not (tools.ROOT / "tests" / path).exists()] == []


def test_missing_tool_is_named_with_its_purpose(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Failed, match="needs micromamba on PATH, to get each CPython"):
        audit.conda.find_micromamba()


def test_step_is_repeated_only_if_it_failed_or_its_recipe_changed(monkeypatch, tmp_path):
    monkeypatch.setattr(tools, "WORK", tmp_path)
    filled = []

    def fail(directory):
        (directory / "half").touch()
        tools.run("sh", "-c", "echo no room; exit 3")

    tools.kept("step", filled.append, "first")
    tools.kept("step", filled.append, "first")
    assert len(filled) == 1
    with pytest.raises(Failed, match=r"exit status 3: .*\nno room"):
        tools.kept("step", fail, "second")
    directory = tools.kept("step", filled.append, "first")
    assert (len(filled), list(directory.iterdir())) == (2, [])


@pytest.fixture(scope="module")
def module():
    return binaries.read(Path(table.__file__))


def test_reader_finds_what_a_real_module_needs_and_gives(module):
    assert module.processor == HOST
    assert "PyInit_table" in module.exports - module.imports
    assert "PyModuleDef_Init" in module.imports - module.exports
    assert "libc.so.6" in module.libraries


def test_module_is_named_as_this_python_expects():
    assert EXTENSION_SUFFIXES[0] in {target.module_suffix for target in targets.TARGETS}


SWAPS = {"x86_64": bytes.fromhex("90f0480fc70e"), "aarch64": bytes.fromhex("1f2003d508a47fc8")}


@pytest.mark.parametrize("processor", SWAPS)
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"processor": "EM_386"}, "is for EM_386"),
        ({"exports": frozenset()}, "has no entry point"),
        ({"libraries": frozenset({"libatomic.so.1"})}, "needs libatomic.so.1"),
        ({"imports": frozenset({"memcpy", "gettid"})}, "needs gettid"),
        ({"code": bytes.fromhex("0008a47fc8000000")}, "16-byte compare-and-swap"),
    ],
)
def test_audit_refuses_a_module_that_would_not_work(processor, change, fault):
    target = Target("3.11", "manylinux", processor)
    needs = frozenset({"libc.so.6"}), frozenset({"memcpy"})
    sound = binaries.Binary(processor, *needs, frozenset({"PyInit_table"}), SWAPS[processor])
    modules = {f"pyguard/_native/core{target.module_suffix}": replace(sound, **change)}
    found = list(audit.faults(target, modules, [NAME], {"memcpy"}))
    assert [fault in each for each in found] == ([True] if fault else [])


def test_audit_refuses_a_module_that_is_named_for_another_c_library(module):
    modules = {f"pyguard/_native/core.cpython-311-{HOST}-linux-gnu.so": module}
    found = audit.faults(Target("3.11", "musllinux", HOST), modules, [NAME], set())
    assert next(found) == f"pyguard/_native/core.cpython-311-{HOST}-linux-musl.so is missing"
