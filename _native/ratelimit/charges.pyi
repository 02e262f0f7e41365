ON_OUTAGE: dict[str, int]
