"""Exempt views. The gate comes before the router, so an adapter routes a request ahead of time."""

EXEMPT = "_pyguard_exempt"  # an attribute of a view, which functools.wraps carries outwards


class ExemptViews:
    """Remembers which requests lead to exempt views. Clients choose the keys, so it is bounded."""

    _MOST, _LONGEST = 2048, 512

    def __init__(self) -> None:
        self.known: dict[tuple[object, ...], bool] = {}

    def remember(self, key: tuple[object, ...], is_exempt: bool) -> bool:
        if sum(len(part) for part in key if isinstance(part, str)) <= self._LONGEST:
            if len(self.known) >= self._MOST:
                self.known.clear()
            self.known[key] = is_exempt
        return is_exempt
