from tests.gate.conftest import serve

__all__ = ["serve"]
