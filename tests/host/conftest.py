from tests.support.processes import workers

__all__ = ["workers"]
