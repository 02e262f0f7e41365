from typing import final

@final
class Governor:
    max_wait: int
    @property
    def limit(self) -> int: ...
    @property
    def in_flight(self) -> int: ...
    @property
    def baseline(self) -> float: ...
