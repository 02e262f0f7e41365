"""Servers that embed Python in a way of their own."""

import sys
from types import SimpleNamespace

import pytest

from pyguard import Overload
from tests.support.processes import run_python


def test_second_interpreter_is_told_the_cause_and_the_cure():
    done = run_python("""
        import _testcapi, pyguard
        _testcapi.run_in_subinterp("import pyguard")
    """)
    assert "WSGIApplicationGroup %{GLOBAL}" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("has_threads", "overload", "errors"), [(0, Overload(1), 1), (1, Overload(1), 0), (0, None, 0)]
)
def test_uwsgi_without_threads_is_reported_if_the_guard_needs_them(
    make_guard, monkeypatch, caplog, has_threads, overload, errors
):
    """The uWSGI that the tests have cannot turn them off."""
    monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(has_threads=has_threads))
    make_guard(overload=overload)
    assert caplog.text.count("--enable-threads") == errors
