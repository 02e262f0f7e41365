"""A cache for exempt views. The gate runs before the router, so adapters route ahead of time."""


class ExemptViews:
    """Remembers which requests lead to exempt views. Clients choose the keys, so it is bounded."""

    _MAX_ENTRIES, _MAX_KEY_LENGTH = 2048, 512

    def __init__(self) -> None:
        self.known: dict[tuple[object, ...], bool] = {}

    def remember(self, key: tuple[object, ...], is_exempt: bool) -> bool:
        if sum(len(part) for part in key if isinstance(part, str)) <= self._MAX_KEY_LENGTH:
            if len(self.known) >= self._MAX_ENTRIES:
                self.known.clear()
            self.known[key] = is_exempt
        return is_exempt
