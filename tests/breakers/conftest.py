from tests.support.processes import workers  # noqa: F401
