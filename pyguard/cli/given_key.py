"""Finds the buckets of a key that the operator gives, for ``explain`` and ``reset``."""

import ipaddress
import re
import shlex

import click

from pyguard._native.gate.peek import Peek, peek_at_key
from pyguard._native.shm.records import Record
from pyguard._rules.buckets import KeyedRates
from pyguard._rules.top_keys import listed_keys, parse_fingerprint
from pyguard.cli.target import ReadOnlyGuard
from pyguard.config.errors import show
from pyguard.config.rule import Rule

rate_option = click.option("--rate", help="The client's rate, where a callable chooses it.")


def checked_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise click.UsageError("A client's address is like 203.0.113.7 or 2001:db8::7.") from None


def _of_fingerprint(guard: ReadOnlyGuard, owner: str, name: str, fingerprint: int) -> int:
    digests = {
        its: row.digest
        for its, rows in listed_keys(guard.attachment).items()
        for row in rows
        if row.fingerprint == fingerprint
    }
    if name in digests:
        return digests[name]
    if guard.attachment.fleet_secret and not guard.attachment.prefix:  # it is not a bucket's hash
        problem = f"this host does not list fp:{fingerprint:016x}; run this on a host that does"
    elif digests:
        other = next(iter(digests))
        where = "(shedding), which has no buckets" if other is None else f"rule {show(other)}"
        problem = f"that fingerprint is listed under {where}"
    else:
        return fingerprint
    raise click.ClickException(f"{owner}: {problem}")


def _of_listed_or_given(
    guard: ReadOnlyGuard, owner: str, keyed: KeyedRates, key: tuple[str, ...], client: str
) -> int:
    """A listed key's text may not hash to its bucket: an address stands for a missing value."""
    name, text = keyed.rule.name, key[0] if len(key) == 1 else shlex.join(key)
    if len(key) == 1 and (fingerprint := parse_fingerprint(text)) is not None:
        return _of_fingerprint(guard, owner, name, fingerprint)
    rows = listed_keys(guard.attachment).get(name, [])
    same = [row.digest for row in rows if text and row.text == text and not row.is_cut]
    try:
        digest = _of_given(guard, owner, keyed, key, client)
    except click.ClickException:
        if not same:
            raise
        return same[0]
    return same[0] if same and all(row.digest != digest for row in rows) else digest


def _of_given(
    guard: ReadOnlyGuard, owner: str, keyed: KeyedRates, key: tuple[str, ...], client: str
) -> int:
    sources = [part.source for part in keyed.rule._parsed.key]
    if len(sources) == len(key):  # an IPv6 client is listed as its network
        network = rf"(?<=[0-9a-fA-F:])/{guard.settings.ipv6_prefix}$"
        key = tuple(
            re.sub(network, "", value) if source == "ip" and ":" in value else value
            for source, value in zip(sources, key, strict=True)
        )
    try:
        digest = keyed.hash(key, client)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if "" in key and not client and "ip" not in sources:
        raise click.ClickException(f"{owner}: a missing value counts by address; give --client")
    return digest


def peek_at(
    guard: ReadOnlyGuard,
    kind: str,
    rule: Rule,
    key: tuple[str, ...],
    client: str | None,
    rate: str | None,
) -> Peek:
    """``kind`` is "rule", or "limiter" for a rule that stands in for one."""
    owner, record = f"{kind} {show(rule.name)}", Record(guard.attachment, kind, rule.name)
    keyed = KeyedRates(rule, record, guard.gate.proxies, owner)
    address = checked_address(client) if client else ""
    if not callable(rule.rate) and rate is not None:  # another period would be another bucket
        raise click.ClickException(f"{owner}: its rate does not come from code; give no --rate")
    is_listed = kind == "rule" and not rule._parsed.is_global  # or its rows name no bucket
    digest = (_of_listed_or_given if is_listed else _of_given)(guard, owner, keyed, key, address)
    if (rates := keyed.rates(digest, rate or ...)) is None:
        raise click.ClickException(f"{owner}: its rate comes from code; give the client's --rate")
    return peek_at_key(record, rates, digest, bool(rule._parsed.ban))
