"""Names the client whose bucket a request is charged to. The gate itself keeps only a hash."""

from hashlib import blake2b
from typing import Any

from pyguard.config.rule import Rule

# A client has a text for each part of the rule's key: "=" and its value, or "@" and its address.
Client = tuple[str, ...]

_MAX_VALUE = 100  # characters that are kept; a digest stands for the rest
HIDDEN = "***"


def _shortened(part: str) -> str:
    if len(part) <= _MAX_VALUE:
        return part
    digest = blake2b(part.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{part[:_MAX_VALUE]}...{digest}"


def client_of(values: list[Any], address: str) -> Client:
    return tuple(["@" + address if its is None else _shortened("=" + its) for its in values])


def describe(rule: Rule, client: Client, *, show_values: bool) -> str:
    texts = []
    for part, found in zip(rule._parsed.key, client, strict=True):
        if found[0] == "=":
            texts.append(found[1:] if show_values else HIDDEN)
        else:
            missing = "" if part.source == "ip" else f" (no {part.source}:{part.name})"
            texts.append(found[1:] + missing)
    return " ".join(texts) or "global"
