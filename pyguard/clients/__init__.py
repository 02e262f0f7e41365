"""Guards for outbound calls: see ``requests``, ``httpx``, ``httpx2`` and ``aiohttp`` in here."""
