"""The address ranges of blocks.

A range is 17 bytes: its first address, with IPv4 in its IPv6-mapped form, and the length of its
prefix in that form. So each range has one spelling, and ranges sort by address.
"""

import socket
from contextlib import suppress
from ipaddress import IPv6Network, ip_interface, ip_network

from pyguard.config import values
from pyguard.config.errors import show

MAX_BLOCKS = 10_000

_MAPPED = bytes(10) + b"\xff\xff"
_MAPPED_BITS = 96
_ADVICE = 'give an address or a range, such as "203.0.113.7" or "203.0.113.0/24"'


def range_text(packed: bytes) -> str:
    if packed.startswith(_MAPPED):
        return f"{socket.inet_ntoa(packed[12:16])}/{packed[16] - _MAPPED_BITS}"
    return f"{socket.inet_ntop(socket.AF_INET6, packed[:16])}/{packed[16]}"


def _read_quickly(text: str) -> bytes | None:
    """Read a range as ``range_text`` writes it, in a tenth of the time that ipaddress takes."""
    address, _, length = text.partition("/")
    with suppress(OSError, ValueError):
        if ":" in address:
            first, bits = socket.inet_pton(socket.AF_INET6, address), int(length)
        else:
            first, bits = _MAPPED + socket.inet_pton(socket.AF_INET, address), int(length) + 96
        packed = first + bytes([bits])
        if not int.from_bytes(first) % (1 << 128 - bits) and range_text(packed) == text:
            return packed
    return None


def _read(text: str, ipv6_prefix: int) -> bytes:
    try:
        given = ip_interface(text)
    except ValueError:
        raise ValueError(f"it is not an address; {_ADVICE}") from None
    network = given.network
    if int(given.ip) != int(network.network_address):
        raise ValueError(f'it has host bits set; give "{network}", or "{given.ip}" alone')
    if not isinstance(network, IPv6Network):
        return _MAPPED + given.ip.packed + bytes([_MAPPED_BITS + network.prefixlen])
    if "/" not in text and not given.ip.packed.startswith(_MAPPED):
        network = ip_network((given.ip.packed, ipv6_prefix), strict=False)
    return network.network_address.packed + bytes([network.prefixlen])


def parse_range(value: object, ipv6_prefix: int = 128) -> bytes:
    """Parse a range. One IPv6 address stands for its ``ipv6_prefix``, as it does under a rule."""
    text = str(value).strip()
    packed = _read_quickly(text) or _read(text, ipv6_prefix)
    if packed[16] == (_MAPPED_BITS if packed.startswith(_MAPPED) else 0):
        raise ValueError("it would block everyone; give a narrower range")
    return packed


def parse_ranges(value: object, ipv6_prefix: int) -> list[bytes]:
    """Parse a range or a collection of them, without repeats."""
    items, found = values.as_list(value, 10 * MAX_BLOCKS, "ranges"), {}
    for item in items:
        try:
            found[parse_range(item, ipv6_prefix)] = True
        except ValueError as error:
            raise ValueError(error if item is value else f"{show(item)}: {error}") from None
        if len(found) > MAX_BLOCKS:
            raise ValueError(f"give at most {MAX_BLOCKS:,} ranges")
    return list(found)
