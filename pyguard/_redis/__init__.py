"""The network side of fleet-wide limits. The decisions are in ``_native/redis``."""
