"""Importing pyguard leaves a service free to set up logging and gevent afterwards."""

import pytest

from tests.support.processes import run_python


def test_logging_configured_after_the_import_does_not_disable_the_logger():
    done = run_python("""
        import logging.config, pyguard
        logging.config.dictConfig({"version": 1})
        print(logging.getLogger("pyguard").disabled)
    """)
    assert done.stdout == "False\n", done.stderr


def test_ssl_is_not_imported_before_gevent_can_patch_it():
    done = run_python("import sys, pyguard; print('ssl' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize("module", ["gevent", "gevent.monkey"])
def test_library_that_another_thread_is_still_importing_fails_no_call(module, tmp_path):
    done = run_python(f"""
        import sys, types, pyguard
        sys.modules[{module!r}] = types.ModuleType({module!r})
        guard = pyguard.Guard("api", state_dir={str(tmp_path)!r})
        limiter = guard.limiter("sms", "20/second", burst=1)
        print([limiter.acquire(wait=60).allowed for _ in range(3)])
    """)
    assert (done.stdout, done.stderr) == ("[True, True, True]\n", "")
