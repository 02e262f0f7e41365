IN_USE_BYTE: int
REPAIR_BYTE: int
USES_LINUX: bool

def reserve(fd: int, size: int) -> None: ...
