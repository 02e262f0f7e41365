"""Importing pyguard leaves a service free to set up logging and gevent afterwards."""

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
