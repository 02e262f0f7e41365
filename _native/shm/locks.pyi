IN_USE_BYTE: int
REPAIR_BYTE: int

def is_used_elsewhere(fd: int) -> bool: ...
