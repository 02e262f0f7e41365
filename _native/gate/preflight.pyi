from collections.abc import Iterable

from pyguard._native.gate.permit import Permit

def settle_preflight(
    permit: Permit, status: int, headers: Iterable[tuple[str, str] | tuple[bytes, bytes]]
) -> None: ...
