from pyguard.middleware._core.drain import MOST_BYTES, after_refusal

__all__ = ["MOST_BYTES", "after_refusal"]
