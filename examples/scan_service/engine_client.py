"""Asks the engine, whose host and port are in ENGINE. It knows nothing of the guard."""

import json
import os
from http.client import HTTPConnection, HTTPException

ENGINE = os.environ["ENGINE"]


class EngineError(Exception):
    """The engine could not be reached, or answered with an error."""


def call_engine(path: str, sample: bytes | None = None, *, timeout: float) -> dict[str, str]:
    connection = HTTPConnection(ENGINE, timeout=timeout)
    try:
        connection.request("GET" if sample is None else "POST", path, sample)
        answer = connection.getresponse()
        if answer.status != 200:
            raise EngineError(f"status {answer.status}")
        return json.load(answer)
    except (ConnectionError, HTTPException) as error:
        raise EngineError("no answer") from error
    finally:
        connection.close()
