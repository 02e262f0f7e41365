"""The commands that change a running guard: ``reset``, ``breaker`` and ``rules``."""

import json
from collections.abc import Callable
from typing import BinaryIO

import click

from pyguard._control.stored_rules import read_changes
from pyguard._native.gate.peek import Peek, peek_at_key
from pyguard._native.http.keys import KeyPart
from pyguard._native.shm.records import Record, key_segment
from pyguard._rules.key_forms import normalizer
from pyguard._state.live_config import RULES, read_live_config
from pyguard._state.manifest import CODE, describe_rule
from pyguard.cli import options
from pyguard.cli.explain import as_wsgi, checked_address, keys_of
from pyguard.cli.fleet import sync_with_redis
from pyguard.cli.target import ReadOnlyGuard, Target
from pyguard.cli.text import display, page, print_json, safe, say, span, table
from pyguard.config.durations import DAY, MILLISECOND, duration
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.keys import Key
from pyguard.config.limiter import change_limiter
from pyguard.config.published import Table, merged
from pyguard.config.rates import parse_rates
from pyguard.config.rule import Rule
from pyguard.config.text import MAX_BYTES, parse_toml


def _key_part(key: Key, value: str) -> KeyPart:
    """A key part that yields this value for any request, in the form that the gate hashes."""
    if key.source == "ip":
        return KeyPart("ip", "", None)
    if key.source == "header":
        value = as_wsgi(value.strip())
    elif key.source == "param" and (normalize := normalizer("param")):
        value = normalize(value)
    return KeyPart("callable", "", lambda _: value)


def _limiter_in_force(guard: ReadOnlyGuard, name: str, given: Table) -> Table:
    """A limiter's settings with any valid published change; otherwise ``given`` itself."""
    if (published := guard.registry.published.limiters.get(name)) is None:
        return given
    try:
        change_limiter(name, given, published)
    except ConfigError:
        return given
    return merged(given, published)


def _peek(
    guard: ReadOnlyGuard,
    kind: str,
    record: Record,
    rule: Rule | None,
    values: tuple[str, ...],
    client: str | None,
    rate: str | None,
) -> Peek:
    """Find the bucket of the key that the operator gave."""
    owner = f"{kind} {show(record.name)}"
    if rule is not None:
        keys = [key for key in keys_of(rule) if key.source != "global"]
        given, burst = rule.rate, rule.burst
    elif kind == "limiter" and (table := guard.description.get("limiters", {}).get(record.name)):
        table = _limiter_in_force(guard, record.name, table)
        keys, given, burst = [Key("callable")] * len(values), table["rate"], table.get("burst")
    else:
        raise click.ClickException(f"{owner}: its key is not known here; reset it with no KEY")
    if kind == "limiter" and "" in values:
        raise click.ClickException(f"{owner}: to refill an empty key, reset it with no KEY")
    if not callable(given) and rate is not None:  # another period would be another bucket
        raise click.ClickException(f"{owner}: its rate does not come from code; give no --rate")
    if callable(given) and rate is None:
        raise click.ClickException(f"{owner}: its rate comes from code; give the client's --rate")
    sources = [key.source for key in keys]
    if "callable" in sources and len(values) > len(keys):  # it may return a tuple
        at = sources.index("callable")
        keys[at : at + 1] = [keys[at]] * (len(values) - len(keys) + 1)
    if len(values) != len(keys):
        parts = ", ".join(f"{key.source}:{key.name}".rstrip(":") for key in keys)
        advice = f"give one KEY for each of {parts}" if keys else "it is global; give no KEY"
        raise click.ClickException(f"{owner}: {advice}")
    pairs = list(zip(keys, values, strict=True))
    client = next((value for key, value in pairs if key.source == "ip"), client)
    if "" in values and client is None:
        raise click.ClickException(f"{owner}: a missing value counts by address; give --client")
    request = guard.gate.proxies.request({"REMOTE_ADDR": client and checked_address(client)}, False)
    rates = read(owner, "rate", rate or given, lambda text: parse_rates(text, record.name, burst))
    return peek_at_key(record, rates, tuple(_key_part(*pair) for pair in pairs), request)


@click.command()
@click.argument("rule")
@click.argument("key", nargs=-1)
@click.option("--limiter", is_flag=True, help="RULE is a limiter, though a rule has its name.")
@click.option("--client", metavar="ADDRESS", help='The client address, for a KEY of "".')
@click.option("--rate", help="The client's rate, where a callable chooses it.")
@options.redis_url
@options.with_target
def reset(
    target: Target,
    rule: str,
    key: tuple[str, ...],
    limiter: bool,
    client: str | None,
    rate: str | None,
    redis: str | None,
) -> None:
    """Refill one key's bucket under a rule or a limiter; with no KEY, every key's.

    KEY is what the rule counts by: an address, a header's value. Give one for each part of it.
    """
    if not key and (client is not None or rate is not None):
        raise click.UsageError("--client and --rate go with a KEY; with none, every key is reset.")
    with target.attach() as guard:
        kind = guard.find(rule, "limiter") if limiter else guard.find(rule, "rule", "limiter")
        known = next((its for its in guard.all_rules if kind == "rule" and its.name == rule), None)
        if known is not None and known.rate is None:
            raise click.ClickException(f"rule {show(rule)} has no rate, so nothing to reset")
        record = Record(guard.attachment, kind, rule)
        peek = _peek(guard, kind, record, known, key, client, rate) if key else None
        try:
            if guard.description["redis"]:
                _reset_in_redis(guard, kind, rule, peek, redis)
        except click.ClickException as error:
            raise click.ClickException(f"reset on this host only: {error.message}") from None
        finally:  # last, or a reply from Redis could drain the bucket again
            (peek or record).refill()
        where = "every host" if guard.description["redis"] else "this host"
    say(f"Reset {'that key' if key else 'every key'} of {kind} {show(rule)} on {where}.")


def _reset_in_redis(
    guard: ReadOnlyGuard, kind: str, name: str, peek: Peek | None, url: str | None
) -> None:
    from pyguard.cli.servers import deployment_of, reach_redis

    with reach_redis(deployment_of(guard.description, url)) as redis:
        if peek is None:
            prefix = guard.attachment.prefix
            redis.delete_all(b"%b%b:%b:" % (prefix, kind.encode(), key_segment(name)))
        elif script_call := peek.script_call():
            redis.delete(map(script_call.key, range(script_call.size)))


def _change(guard: ReadOnlyGuard, change: Callable[[], bool], done: str, redis: str | None) -> None:
    """Make a change to the live config, and say how far it has reached."""
    store, failures = guard.publisher.store, list[str | None]()
    guard.publisher.send_now = lambda: failures.append(sync_with_redis(guard, redis))
    if not change():
        why = "".join(f" ({failure})" for failure in failures if failure)
        raise click.ClickException(
            f"{done} on this host only: {store} has not stored the change{why}. "
            "The elected worker will send it once it is running and connected."
        )
    say(f"{done} on {'every host' if store else 'this host'}.")


@click.command()
@click.argument("state", type=click.Choice(["open", "close", "auto"]), metavar="open|close|auto")
@click.argument("name")
@click.option("--for", "length", metavar="DURATION", help="Such as 10m. Default: until auto.")
@options.redis_url
@options.with_target
def breaker(target: Target, state: str, name: str, length: str | None, redis: str | None) -> None:
    """Force a breaker open or closed; auto releases it, closed."""
    if length is not None and state == "auto":
        raise click.UsageError("--for goes with open or close.")
    parse = duration(MILLISECOND, 3650 * DAY)
    time = None if length is None else read("option", "--for", length, parse)
    forced = {"open": "open", "close": "closed", "auto": None}[state]
    with target.attach() as guard:
        guard.find(name, "breaker")
        done = f"Breaker {show(name)} is {f'held {forced}' if forced else 'automatic'}"
        done += f" for {span(time / 1e9)}" if time else ""
        _change(guard, lambda: guard.publisher.force(name, forced, time), done, redis)


@click.group()
@options.remember_target
def rules() -> None:
    """Publish rules and breaker settings, show those in force, or go back to the code's."""


@rules.command()
@click.argument("file", type=click.File("rb"))
@options.redis_url
@options.with_target
def push(target: Target, file: BinaryIO, redis: str | None) -> None:
    """Publish the [[rules]] and [breakers] of a TOML file, or of the standard input ("-").

    They replace what was published before. Settings that they omit keep the code's values.
    """
    owner, data = f"file {show(getattr(file, 'name', '-'))}", file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.ClickException(f"{owner}: must be at most {MAX_BYTES:,} bytes")
    text = data.decode(errors="surrogateescape")
    given = parse_toml(text, owner).keys()
    if not given & {"rules", "breakers"}:
        raise click.ClickException(f"{owner} has no rules; to withdraw them, use: rules clear")
    with target.attach() as guard:
        _change(guard, lambda: guard.publish(text), "The published rules apply", redis)
        for rule in guard.registry.rules[len(guard.settings.rules) :]:
            if rule.path is None:
                say(f"Rule {show(rule.name)} is not in the code, and applies to every path.")
    if left := given - {"name", "rules", "breakers"}:
        say(f"Left out, since they cannot change while running: {', '.join(sorted(left))}.")


@rules.command()
@options.redis_url
@options.with_target
def clear(target: Target, redis: str | None) -> None:
    """Withdraw the published rules, so that the code's apply."""
    with target.attach() as guard:
        _change(guard, lambda: guard.publish(None), "The rules in the code apply", redis)


def _settings(given: Table) -> str:
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in given.items()}
    line = " ".join(f"{name}={text}" for name, text in texts.items() if name != "name")
    return line.replace(json.dumps(CODE), "(code)")


@rules.command("show")
@options.as_json
@options.redis_url
@options.with_target
def show_rules(target: Target, as_json: bool, redis: str | None) -> None:
    """Show the rules in force, and what was published."""
    with target.attach() as guard:
        if failure := sync_with_redis(guard, redis):
            click.echo(safe(f"pyguard: these are the rules last known here; {failure}"), err=True)
        entry = (read_live_config(guard.publisher.control)[1] or {}).get(RULES)
        all_rules = guard.all_rules
        from_code = {id(rule) for rule in (*guard.settings.rules, *guard.registry.views.values())}
        limiters = {
            name: {setting: value for setting, value in found.items() if value is not None}
            for name, given in guard.description.get("limiters", {}).items()
            if (found := _limiter_in_force(guard, name, given)) is not given
        }
    in_force = [describe_rule(rule) for rule in all_rules]
    sources = ["code" if id(rule) in from_code else "published" for rule in all_rules]
    changes = read_changes((entry and entry.content) or {})
    used = {*limiters, *(rule.name for rule in all_rules if id(rule) not in from_code)}
    unused = {its["name"]: its for its in changes.rules if its["name"] not in used}
    if as_json:
        text = {"rules": changes.rules, "breakers": changes.breakers}
        is_published = entry and entry.content is not None
        published = {part: its for part, its in text.items() if its} if is_published else None
        found = {"rules": in_force, "limiters": limiters, "unused": list(unused)}
        return print_json(found | {"published": published})
    rows = [[its["name"], by, _settings(its)] for its, by in zip(in_force, sources, strict=True)]
    parts = [table(["Rule", "From", "Settings"], rows)]
    for kind, tables in ("Limiter", limiters), ("Breaker", changes.breakers), ("Unused", unused):
        if rows := [[name, "published", _settings(given)] for name, given in tables.items()]:
            parts.append(table([kind, "From", "Settings"], rows))
    return display(page(parts))
