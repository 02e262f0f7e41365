"""Settings about who a request is from: trusted proxies and exemptions."""

import re
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import Any, NamedTuple

from pyguard._native.http.request import Request
from pyguard.config import values
from pyguard.config.keys import TOKEN
from pyguard.config.patterns import Pattern, parse_pattern

Network = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network
Exemption = Network | Callable[[Request], object]  # a string may also be a path pattern
Range = tuple[str, int]  # the first address, and the length of the prefix

_MAX_ENTRIES = 100_000  # a large cloud publishes over 10,000 ranges


class Trust(NamedTuple):
    ranges: list[Range]
    unix: bool
    hops: int


class Exemptions(NamedTuple):
    paths: list[Pattern]
    ranges: list[Range]
    tests: list[Callable[..., Any]]


def _range(value: object, advice: str) -> Range:
    try:
        network = ip_network(str(value).strip())
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None
    return str(network.network_address).partition("%")[0], network.prefixlen


def parse_trust(value: object) -> Trust:
    if isinstance(value, int):
        return Trust([], False, values.integer(0, 32)(value))
    items = [str(item).strip().lower() for item in values.as_list(value, _MAX_ENTRIES)]
    advice = 'give ranges such as "10.0.0.0/8", "unix", or the number of proxies'
    return Trust([_range(item, advice) for item in items if item != "unix"], "unix" in items, 0)


def parse_client_header(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(TOKEN, name := value.strip()):
        raise ValueError('must be the name of a header, such as "CF-Connecting-IP"')
    spelling = name.lower().replace("_", "-")
    if spelling in ("x-forwarded-for", "forwarded"):
        raise ValueError(
            "that header lists several hops; leave client_header out, and X-Forwarded-For is read"
        )
    if name.startswith("HTTP_"):
        raise ValueError(f'give the name as it is sent: "{spelling.removeprefix("http-")}"')
    return name


def parse_exemptions(value: object) -> Exemptions:
    found = Exemptions([], [], [])
    for item in values.as_list(value, _MAX_ENTRIES):
        if callable(item):
            found.tests.append(values.function("request")(item))
        elif isinstance(item, str) and item.strip().startswith("/"):
            found.paths.append(parse_pattern(item, strict=True))
        else:
            found.ranges.append(_range(item, 'a path starts with "/"'))
    return found
