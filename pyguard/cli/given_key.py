"""Finds the buckets of a key that the operator gives, for ``explain`` and ``reset``."""

import ipaddress
import re

import click

from pyguard._native.gate.peek import Peek, peek_at_key
from pyguard._native.shm.records import Record
from pyguard._rules.buckets import KeyedRates
from pyguard._rules.top_keys import digest_of, parse_fingerprint
from pyguard.cli.target import ReadOnlyGuard
from pyguard.config.errors import show
from pyguard.config.rule import Rule

rate_option = click.option("--rate", help="The client's rate, where a callable chooses it.")


def checked_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise click.UsageError("A client's address is like 203.0.113.7 or 2001:db8::7.") from None


def _digest(
    guard: ReadOnlyGuard, owner: str, keyed: KeyedRates, key: tuple[str, ...], client: str
) -> int:
    rule = keyed.rule
    if len(key) == 1 and (fingerprint := parse_fingerprint(key[0])) is not None:
        if (digest := digest_of(guard.attachment, rule.name, fingerprint)) is None:
            raise click.ClickException(
                f"{owner}: this host does not list {key[0]}; run this on a host that does"
            )
        return digest
    sources = [part.source for part in rule._parsed.key if part.source != "global"]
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
    digest = _digest(guard, owner, keyed, key, address)
    if (rates := keyed.rates(digest, rate or ...)) is None:
        raise click.ClickException(f"{owner}: its rate comes from code; give the client's --rate")
    return peek_at_key(record, rates, digest, bool(rule._parsed.ban))
