"""The commands that change a running guard: ``breaker`` and ``rules``."""

from typing import BinaryIO

import click

from pyguard._control.publisher import parse_length
from pyguard._control.stored_rules import read_changes
from pyguard._state.live_config import RULES, live_entries
from pyguard._state.manifest import describe_rule
from pyguard.cli import options
from pyguard.cli.fleet import catch_up, make_change
from pyguard.cli.preview import preview
from pyguard.cli.target import ReadOnlyGuard, Target
from pyguard.cli.text import display, page, print_json, say, setting_text, span, table
from pyguard.config.errors import read, show
from pyguard.config.published import Table
from pyguard.config.text import MAX_BYTES, PUBLISHED_PARTS, parse_toml, published_tables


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
    time = None if length is None else read("option", "--for", length, parse_length)
    forced = {"open": "open", "close": "closed", "auto": None}[state]
    with target.attach() as guard:
        guard.find(name, "breaker")
        done = f"Breaker {show(name)} is {f'held {forced}' if forced else 'automatic'}"
        done += f" for {span(time / 1e9)}" if time else ""
        make_change(guard, lambda: guard.publisher.force(name, forced, time), done, redis)


@click.group()
@options.remember_target
def rules() -> None:
    """Publish rules and breaker settings, show those in force, or go back to the code's."""


_dry_run = click.option("--dry-run", is_flag=True, help="Only print what would change.")


def _publish(guard: ReadOnlyGuard, text: str | None, redis: str | None, dry_run: bool) -> None:
    """Print what changes, and then change it. ``None`` withdraws the published rules."""
    stored = None if text is None else guard.registry.prepare(published_tables(text, guard.name))
    pushed = guard.registry.check(stored or {})
    catch_up(guard, redis, "rules")
    for line in preview(guard, pushed) or ["No setting changes."]:
        say(line)
    for rule in pushed.rules[len(guard.settings.rules) :]:
        if rule.path is None:
            say(f"Rule {show(rule.name)} is not in the code, and applies to every path.")
    if dry_run:
        return say("This was a dry run: nothing has changed.")
    # Even if no setting changes here, since other hosts may have other code.
    done = "The rules in the code apply" if text is None else "The published rules apply"
    return make_change(guard, lambda: guard.publisher.publish(RULES, stored), done, redis)


@rules.command()
@click.argument("file", type=click.File("rb"))
@_dry_run
@options.redis_url
@options.with_target
def push(target: Target, file: BinaryIO, dry_run: bool, redis: str | None) -> None:
    """Publish the [[rules]], [breakers] and [semaphores] of a TOML file ("-" for standard input).

    They replace what was published before. Settings that they omit keep the code's values.
    It prints each setting that changes.
    """
    owner, data = options.read_whole(file, MAX_BYTES)
    text = data.decode(errors="surrogateescape")
    given = parse_toml(text, owner).keys()
    if not given & PUBLISHED_PARTS:
        raise click.ClickException(f"{owner} has no rules; to withdraw them, use: rules clear")
    with target.attach() as guard:
        _publish(guard, text, redis, dry_run)
    if left := given - {"name", *PUBLISHED_PARTS}:
        say(f"Left out, since they cannot change while running: {', '.join(sorted(left))}.")


@rules.command()
@_dry_run
@options.redis_url
@options.with_target
def clear(target: Target, dry_run: bool, redis: str | None) -> None:
    """Withdraw the published rules, so that the code's apply."""
    with target.attach() as guard:
        _publish(guard, None, redis, dry_run)


def _settings(given: Table) -> str:
    texts = {name: setting_text(value) for name, value in given.items()}
    keys = given.get("per_key")
    if isinstance(keys, dict) or (keys and "rate" in given):  # a semaphore's is a limit
        texts["per_key"] = f"({len(keys) if isinstance(keys, dict) else keys:,} keys)"
    return " ".join(f"{name}={text}" for name, text in texts.items() if name != "name")


@rules.command("show")
@options.as_json
@options.redis_url
@options.with_target
def show_rules(target: Target, as_json: bool, redis: str | None) -> None:
    """Show the rules and view limits in force, and what was published."""
    with target.attach() as guard:
        catch_up(guard, redis, "rules")
        entry = live_entries(guard.publisher.control).get(RULES)
        all_rules = guard.all_rules
        from_code = {id(rule) for rule in (*guard.settings.rules, *guard.registry.views.values())}
        limiters = {
            name: {setting: value for setting, value in found.items() if value is not None}
            for name, found in guard.limiters.items()
            if found is not guard.description["limiters"][name]
        }
    in_force = [describe_rule(rule) for rule in all_rules]
    sources = ["code" if id(rule) in from_code else "published" for rule in all_rules]
    changes = read_changes((entry and entry.content) or {})
    used = {*limiters, *(rule.name for rule in all_rules if id(rule) not in from_code)}
    unused = {its["name"]: its for its in changes.rules if its["name"] not in used}
    if as_json:
        text = {
            "rules": changes.rules,
            "breakers": changes.breakers,
            "semaphores": changes.semaphores,
        }
        is_published = entry and entry.content is not None
        published = {part: its for part, its in text.items() if its} if is_published else None
        found = {"rules": in_force, "limiters": limiters, "unused": list(unused)}
        return print_json(found | {"published": published})
    rows = [[its["name"], by, _settings(its)] for its, by in zip(in_force, sources, strict=True)]
    parts = [table(["Rule", "From", "Settings"], rows)]
    others = {"Limiter": limiters, "Breaker": changes.breakers, "Semaphore": changes.semaphores}
    for kind, tables in (others | {"Unused": unused}).items():
        if rows := [[name, "published", _settings(given)] for name, given in tables.items()]:
            parts.append(table([kind, "From", "Settings"], rows))
    return display(page(parts))
