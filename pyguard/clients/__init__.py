"""Guards for outbound calls: see the modules ``requests`` and ``httpx``."""
