from collections.abc import Sequence
from typing import final

@final
class Networks:
    def __new__(cls, ranges: Sequence[tuple[str, int]], spare: int = 0) -> Networks: ...
