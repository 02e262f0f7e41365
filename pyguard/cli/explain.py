"""``pyguard explain``: what the rules would do with a request, or with one key's."""

import os
import re
from http import HTTPMethod
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import click

from pyguard._native.gate.peek import Peek, address_key, peek_at_request
from pyguard._native.http.methods import WEBSOCKET
from pyguard._rules.top_keys import parse_fingerprint
from pyguard._state.manifest import CODE, describe_rule
from pyguard.cli import options
from pyguard.cli.blocks import describe
from pyguard.cli.given_key import checked_address, peek_at, rate_option
from pyguard.cli.target import ReadOnlyGuard, Target
from pyguard.cli.text import display, page, print_json, span, styled, table
from pyguard.config.calendars import UNITS
from pyguard.config.durations import SECOND
from pyguard.config.errors import show
from pyguard.config.keys import TOKEN, Key, environ_key
from pyguard.config.ranges import parse_range
from pyguard.config.rule import Rule, parse_wait

_SECRET = r"(?i)^cookie:|auth|cookie|key|pass|secret|session|token"
_GUESSES = {
    "when": "its when= is taken to be true",
    "rate": "its rate comes from code",
    "cost": "its cost is taken to be 1",
}


def as_wsgi(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


def _environ(method: str, target: str, client: str, headers: tuple[str, ...]) -> dict[str, str]:
    if re.match("(?i)https?://", target):
        target = re.sub("^[^/]*//[^/?]*/?", "/", target)
    if not re.fullmatch(TOKEN, method) or not target.startswith("/"):
        raise click.UsageError("Give a method and a path, as in: GET /scan/full.")
    parts = urlsplit("//host" + target)
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": unquote_to_bytes(os.fsencode(parts.path)).decode("latin-1"),
        "QUERY_STRING": as_wsgi(parts.query),
        "REMOTE_ADDR": checked_address(client),
    }
    if method.upper() == WEBSOCKET:
        environ |= {"REQUEST_METHOD": "GET", "HTTP_UPGRADE": "websocket"}
    for header in headers:
        name, colon, value = header.partition(":")
        if not colon or not re.fullmatch(TOKEN, name):
            raise click.UsageError('A header is like -H "X-Device-Id: abc".')
        name, value = environ_key(name), as_wsgi(value.strip())
        separator = "; " if name == "HTTP_COOKIE" else ","
        environ[name] = environ[name] + separator + value if name in environ else value
    return environ


def _part_text(part: Key, value: str | None, address: str) -> str:
    if part.source in ("ip", "callable"):
        return f"ip={address}" if part.source == "ip" else "(code)"
    setting = f"{part.source}:{part.name}"
    if value is None:
        return f"{setting} is missing, so {address}"
    return f"{setting}={'***' if re.search(_SECRET, setting) else value}"


def _key_texts(rule: Rule, keys: list[list[str | None]], address: str) -> list[str]:
    """A repeated query field or cookie has two texts, since the gate charges both values."""
    return [
        _part_text(part, value, address)
        for part, *values in zip(rule._parsed.key, *keys, strict=True)
        for value in dict.fromkeys(values)
    ] or ["global"]


def _look_in_redis(guard: ReadOnlyGuard, peeks: list[Peek], url: str | None) -> list[str]:
    from pyguard.cli.servers import deployment_of, reach_redis

    try:
        with reach_redis(deployment_of(guard.description, url)) as redis:
            for peek in peeks:
                redis.look(peek)
    except click.ClickException as error:
        return [f"The buckets are as this host last knew them: {error.message}"]
    return []


def _verdict(rule: Rule, found: dict[str, Any], stats: dict[str, Any], is_preflight: bool) -> str:
    buckets, slots = found["buckets"], stats["slots"]["rules"].get(rule.name, {})
    waits = [bucket["retry_after"] for bucket in buckets]
    max_delay = parse_wait(rule.wait or 0) / 1e9
    is_unavailable = stats.get("redis", {}).get("in_outage")
    is_denied = is_unavailable and (rule.on_outage or "").strip().lower() == "deny"
    uses_breaker = rule.breaker not in (None, False) and (rule.methods or not is_preflight)
    if uses_breaker and stats["breakers"][rule.name]["state"] == "open":
        verdict = "breaker"
    elif rule.rate is not None and is_denied:
        verdict = "outage"
    elif found.get("banned_for", 0) > max_delay:
        verdict = "ban"
    elif None in waits or max(waits, default=0) > max_delay:
        verdict = "rate"
    elif isinstance(slots.get("limit"), int) and slots["in_use"] >= slots["limit"]:
        verdict = "wait" if max_delay else "slot"
    elif any(waits):
        verdict = "wait"
    else:
        return "pass"
    return "shadow" if rule.shadow else verdict


def _entry(
    rule: Rule, key: list[str], peeks: list[Peek], stats: dict[str, Any], is_preflight: bool
) -> dict[str, Any]:
    buckets = [bucket for peek in peeks for bucket in peek.buckets()]
    entry: dict[str, Any] = {"name": rule.name, "key": key, "buckets": buckets}
    if rule._parsed.ban:
        entry["banned_for"] = max((peek.banned_for for peek in peeks), default=0)
    return entry | {"verdict": _verdict(rule, entry, stats, is_preflight)}


def _explain(guard: ReadOnlyGuard, environ: dict[str, str], url: str | None) -> dict[str, Any]:
    request = guard.gate.proxies.request(environ, False)
    matches = peek_at_request(guard.gate, request)
    found: dict[str, Any] = {"client": request.client, "exempt": matches is None, "notes": []}
    found["blocks"] = []
    if matches is not None and guard.gate.blocks(request):
        found["blocks"] = guard.blocks.in_force(parse_range(request.client))
    if matches is not None and CODE in guard.description["arguments"]["exempt"]:
        found["notes"].append("Exemptions in code are taken not to apply.")
    if guard.description.get("views"):
        found["notes"].append("Views' own limits are left out: only the app can route.")
    peeks = [peek for _, _, its in matches or () for peek in its]
    if peeks and guard.description["redis"]:
        found["notes"] += _look_in_redis(guard, peeks, url)
    rules, stats = {rule.name: rule for rule in guard.registry.rules}, guard.snapshot()
    found["rules"] = []
    for name, keys, its in matches or ():
        rule, settings = rules[name], describe_rule(rules[name])
        guesses = [text for setting, text in _GUESSES.items() if settings.get(setting) == CODE]
        is_named = any(named for _, named in keys)
        if CODE in settings.get("key", ()):
            guesses, its, is_named = [*guesses, "its key comes from code"], [], False
        if is_named:
            guesses = [text for text in guesses if text != _GUESSES["rate"]]
            guesses.append("this key has a rate of its own, from per_key")
        if rule.concurrency_per_key or rule.concurrency == "auto":
            guesses.append("a slot is taken to be free")
        if not rule.exact and guard.description["redis"]:
            guesses.append("it is not exact, so Redis may lack the hosts' latest debits")
        found["notes"] += [f"Rule {name}: {guess}." for guess in guesses]
        key = _key_texts(rule, [values for values, _ in keys], address_key(request))
        entry = _entry(rule, key, its, stats, request.has_deposit)
        if entry["verdict"] == "pass" and rule.rate is not None and not (its or is_named):
            entry["verdict"] = "unknown"
        found["rules"].append(entry)
    return found


def _period(bucket: dict[str, Any]) -> str:
    if bucket["window"] == "rolling":
        return span(bucket["period"])
    return f"this {UNITS[round(bucket['period']) * SECOND]}, for {span(bucket['reset_after'])}"


def _row(rule: dict[str, Any]) -> list[Any]:
    buckets, verdict = rule["buckets"], rule["verdict"]
    waits = [rule.get("banned_for", 0), *(each["retry_after"] for each in buckets)]
    refuses = verdict in ("rate", "ban", "slot", "breaker", "outage")
    return [
        rule["name"],
        ", ".join(rule["key"]),
        "; ".join(
            f"{each['remaining']:,} of {each['burst']:,} ({_period(each)})" for each in buckets
        ),
        "never" if None in waits else span(max(waits)) if any(waits) else "",
        styled(f"refuse: {verdict}", "red") if refuses else verdict,
    ]


def _explain_key(
    guard: ReadOnlyGuard,
    name: str,
    key: tuple[str, ...],
    client: str | None,
    rate: str | None,
    url: str | None,
) -> dict[str, Any]:
    guard.find(name, "rule")
    rule = next((each for each in guard.all_rules if each.name == name), None)
    if rule is None or rule.rate is None:
        raise click.ClickException(f"rule {show(name)} has no rate that is known here")
    peek = peek_at(guard, "rule", rule, key, client, rate)
    notes = _look_in_redis(guard, [peek], url) if guard.description["redis"] else []
    is_plain = rule.show_keys or parse_fingerprint(key[0]) is not None
    is_plain = is_plain or all(part.source == "ip" for part in rule._parsed.key)
    entry = _entry(rule, list(key) if is_plain else ["***"], [peek], guard.snapshot(), False)
    return {"client": None, "exempt": False, "notes": notes, "blocks": [], "rules": [entry]}


def _is_a_request(target: Target, subject: str, detail: str) -> bool:
    """A rule's key may look like a path, and a method may have any name."""
    is_path = re.match("(?i)/|https?://", detail) is not None
    if not is_path or subject.upper() in (*HTTPMethod.__members__, WEBSOCKET):
        return is_path or subject in HTTPMethod.__members__
    with target.attach() as guard:
        return all(rule.name != subject for rule in guard.all_rules)


@click.command()
@click.argument("subject", metavar="METHOD PATH | RULE KEY...")
@click.argument("details", metavar="", nargs=-1, required=True)
@click.option("--client", "-c", metavar="ADDRESS", help="The peer's address.  [default: 127.0.0.1]")
@click.option("--header", "-H", "headers", multiple=True, metavar="'NAME: VALUE'", help="Repeats.")
@rate_option
@options.redis_url
@options.as_json
@options.with_target
def explain(
    target: Target,
    subject: str,
    details: tuple[str, ...],
    client: str | None,
    headers: tuple[str, ...],
    rate: str | None,
    redis: str | None,
    as_json: bool,
) -> None:
    """Show which rules match a request, under which key, and what remains. It spends nothing.

    With a RULE and a KEY, or the fingerprint that status shows, show what remains of that key's.
    """
    if headers or _is_a_request(target, subject, details[0]):
        if len(details) > 1 or rate is not None:
            raise click.UsageError("Give a method and one path, with no --rate.")
        environ = _environ(subject, details[0], "127.0.0.1" if client is None else client, headers)
        with target.attach() as guard:
            found = _explain(guard, environ, redis)
    else:
        with target.attach() as guard:
            found = _explain_key(guard, subject, details, client, rate, redis)
    if as_json:
        return print_json(found)
    headings = ["Rule", "Key", "Remaining", "Retry in", "Verdict"]
    nothing = styled("The request is exempt." if found["exempt"] else "No rule matches.")
    rules = table(headings, map(_row, found["rules"])) if found["rules"] else nothing
    blocks = [
        styled(f"Refused before any rule: {each['range']} is blocked {describe(each)}.", "red")
        for each in found["blocks"]
    ]
    return display(page([*blocks, rules, *map(styled, found["notes"])]))
