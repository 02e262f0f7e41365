from collections.abc import Iterable
from typing import final

from pyguard._native.http.keys import KeyPart
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import Record

@final
class KeyLists:
    def __init__(
        self,
        attachment: Attachment,
        record: Record | None,
        parts: Iterable[KeyPart],
        shows_keys: bool,
        fleet_secret: bytes | None,
    ) -> None: ...
