"""What a chain's services record of their calls, for the figures. No decision depends on it."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

GIVES_UP = "X-Gives-Up-At"  # on the monotonic clock, which the machine's processes share
TENANT = "X-Tenant"


class Record(NamedTuple):
    """A call that a service has sent to its upstream, or that the engine has answered."""

    at: float  # when it was sent, or when the engine took it up
    gives_up: float  # when the client of the whole chain hangs up
    path: str
    tenant: str
    status: int = 0  # the engine's

    @property
    def is_late(self) -> bool:
        return self.at > self.gives_up


def record(
    file: str, path: str, headers: Mapping[str, str], status: int = 0, at: float = 0
) -> None:
    """Add a line to the file, if the request is traced."""
    if GIVES_UP in headers:
        fields = at or time.monotonic(), float(headers[GIVES_UP]), path, headers[TENANT], status
        with open(file, "ab", buffering=0) as lines:
            lines.write(json.dumps(fields).encode() + b"\n")


def read_records(file: Path) -> list[Record]:
    # The service is still running, so the last line may be unfinished.
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [Record(*json.loads(line)) for line in lines]
