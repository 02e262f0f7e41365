from typing import TypeVar

from pyguard._native.breaker.state_machine import StateMachine
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import Record

_M = TypeVar("_M", bound=StateMachine)

MAX_UPSTREAMS: int

def make_room(attachment: Attachment, name: str) -> bool: ...
def has_place(record: Record) -> bool: ...
def displaced(breakers: list[_M]) -> list[_M]: ...
def note_use(record: Record) -> None: ...
