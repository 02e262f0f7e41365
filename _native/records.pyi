from typing import final

from pyguard._native.host import Attachment

MAX_NAMES: int

@final
class Record:
    def __init__(self, attachment: Attachment, kind: str, name: str) -> None: ...
    @property
    def attachment(self) -> Attachment: ...
    @property
    def name(self) -> str: ...
    def counts(self) -> tuple[int, int, int, int]: ...
