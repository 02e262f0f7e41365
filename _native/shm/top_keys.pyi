from typing import NamedTuple

from pyguard._native.shm.host import Attachment

class TopKey(NamedTuple):
    requests: int
    digest: int
    fingerprint: int
    text: str
    is_address: bool
    is_cut: bool

def read_top_keys(
    attachment: Attachment, most: int
) -> dict[str | None, tuple[list[TopKey], list[TopKey]]]: ...
