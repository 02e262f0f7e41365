"""Names the client whose bucket a request is charged to. The gate itself keeps only a hash."""

import socket
from hashlib import blake2b
from urllib.parse import unquote_plus

from pyguard._native.gate.gate import Gate
from pyguard._native.gate.peek import peek_at_request
from pyguard._native.http.keys import hash_given
from pyguard._native.http.request import Request
from pyguard._native.shm.records import Record
from pyguard._rules.given_keys import rates_by_hash
from pyguard._rules.key_forms import normalizer
from pyguard.config.keys import Key, environ_key
from pyguard.config.rule import Rule

# A client has a text for each part of the rule's key. Its first letter is its kind.
Client = tuple[str, ...]

_KINDS = {"@": "ip", "=": "value", "?": "missing"}  # a missing value counts by address
_MAX_VALUE = 100  # characters that are kept; a digest stands for the rest
HIDDEN = "***"


def _as_typed(text: str) -> str:
    return text if text.isascii() else text.encode("latin-1").decode(errors="replace")


def _shortened(part: str) -> str:
    if len(part) <= _MAX_VALUE:
        return part
    digest = blake2b(part.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{part[:_MAX_VALUE]}...{digest}"


class Keys:
    """Reads one rule's key from requests, as ``_native/http/keys.pyx`` does."""

    def __init__(self, rule: Rule, gate: Gate, ipv6_prefix: int) -> None:
        self._rule, self._gate, self._ipv6_prefix = rule, gate, ipv6_prefix
        self._parts = [part for part in rule._parsed.key if part.source != "global"]
        self._normalize = {part.source: normalizer(part.source) for part in self._parts}
        self._is_address = [part.source for part in self._parts] == ["ip"]
        # Whether a request has had a value for the key, or it needs none.
        self.has_had_value = all(part.source == "ip" for part in self._parts)
        self._record = Record(gate.attachment, "rule", rule.name)
        self._named = rates_by_hash(rule, self._record, gate.proxies)

    def clients(self, request: Request, address: str) -> list[tuple[Client, bool]]:
        """Return the client, and whether ``per_key`` names it.

        There are two if a query field or a cookie is repeated, since the gate charges both.
        """
        if ":" in address:
            address = self._network(address)
        if self._is_address and not self._named:
            return [(("@" + address,), False)]
        first, last = [], []
        for part in self._parts:
            values = [] if part.source == "ip" else self._values(part, request)
            self.has_had_value |= any(values)
            absent = ("@" if part.source == "ip" else "?") + address
            first.append("=" + values[0] if values and values[0] else absent)
            last.append("=" + values[-1] if values and values[-1] else absent)
        return [
            (tuple(map(_shortened, each)), bool(self._named) and self._is_named(each))
            for each in ([first] if first == last else [first, last])
        ]

    def describe(self, client: Client, *, show_values: bool) -> str:
        texts = []
        for part, found in zip(self._parts, client, strict=True):
            kind, text = _KINDS[found[0]], found[1:]
            if kind == "value":
                text = _as_typed(text) if part.source == "header" else text
                texts.append(text if show_values else HIDDEN)
                continue
            text += f"/{self._ipv6_prefix}" if ":" in text and self._ipv6_prefix < 128 else ""
            missing = f" (no {part.source}:{part.name})" if kind == "missing" else ""
            texts.append((text or "no address") + missing)
        return " ".join(texts) or "global"

    def _is_named(self, parts: list[str]) -> bool:
        given = [(_KINDS[part[0]], part[1:]) for part in parts]
        return hash_given(self._record, self._gate.proxies, given) in self._named

    def _network(self, address: str) -> str:
        spare = 128 - self._ipv6_prefix
        number = int.from_bytes(socket.inet_pton(socket.AF_INET6, address)) >> spare << spare
        return socket.inet_ntop(socket.AF_INET6, number.to_bytes(16))

    def _values(self, part: Key, request: Request) -> list[str]:
        if part.source == "header":
            return [request.raw.get(environ_key(part.name), "").strip()]
        if part.source == "query":
            pairs = [each.partition("=") for each in request.raw["QUERY_STRING"].split("&")]
            return [
                _as_typed(unquote_plus(value, "latin-1"))
                for name, _, value in pairs
                if _as_typed(unquote_plus(name, "latin-1")) == part.name
            ]
        normalize = self._normalize[part.source]
        assert normalize is not None
        if part.source == "cookie":
            header = _as_typed(request.raw.get("HTTP_COOKIE", ""))
            pairs = [each.partition("=") for each in header.split(";")]
            found = [its.strip() for name, sign, its in pairs if sign and name.strip() == part.name]
            return normalize(header, part.name, found) if found[1:] or '"' in header else found
        matches = peek_at_request(self._gate, request) or ()
        value = next(params for name, params, _ in matches if name == self._rule.name)[part.name]
        if all(its.params[part.name] == len(its.segments) for its in self._rule._parsed.patterns):
            return [value]  # the rest of the path
        return [normalize(value, request.path.rstrip("/").endswith("/" + value))]
