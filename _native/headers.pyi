STYLES: dict[str, int]
