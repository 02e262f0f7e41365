"""``pyguard reset``: refills buckets, and lifts bans."""

import click

from pyguard._native.gate.peek import Peek, peek_at_key
from pyguard._native.shm.records import Record, key_segment
from pyguard._rules.buckets import KeyedRates
from pyguard.cli import options
from pyguard.cli.explain import checked_address
from pyguard.cli.target import ReadOnlyGuard, Target
from pyguard.cli.text import say
from pyguard.config.errors import show
from pyguard.config.rule import Rule


def _limiter_as_a_rule(guard: ReadOnlyGuard, name: str, key: tuple[str, ...]) -> Rule | None:
    """A rule that hashes keys as the limiter does, and has its rates."""
    if (table := guard.limiters.get(name)) is None:
        return None
    if "" in key:
        raise click.ClickException(
            f"limiter {show(name)}: to refill an empty key, reset it with no KEY"
        )
    return Rule(name, key=str, **{each: its for each, its in table.items() if each != "name"})


def _peek(
    owner: str,
    keyed: KeyedRates,
    record: Record,
    key: tuple[str, ...],
    client: str,
    rate: str | None,
) -> Peek:
    """Find the buckets of the key that the operator gave."""
    rule = keyed.rule
    if not callable(rule.rate) and rate is not None:  # another period would be another bucket
        raise click.ClickException(f"{owner}: its rate does not come from code; give no --rate")
    try:
        digest = keyed.hash(key, client)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if "" in key and not client and all(part.source != "ip" for part in rule._parsed.key):
        raise click.ClickException(f"{owner}: a missing value counts by address; give --client")
    if (rates := keyed.rates(digest, rate or ...)) is None:
        raise click.ClickException(f"{owner}: its rate comes from code; give the client's --rate")
    return peek_at_key(record, rates, digest, bool(rule._parsed.ban))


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
    """Refill one key's bucket under a rule or limiter, and lift its ban; with no KEY, all.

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
        owner, peek = f"{kind} {show(rule)}", None
        if key:
            known = known if kind == "rule" else _limiter_as_a_rule(guard, rule, key)
            if known is None:
                raise click.ClickException(
                    f"{owner}: its key is not known here; reset it with no KEY"
                )
            keyed = KeyedRates(known, record, guard.gate.proxies, owner)
            peek = _peek(owner, keyed, record, key, checked_address(client) if client else "", rate)
        try:
            if guard.description["redis"]:
                _reset_in_redis(guard, kind, rule, peek, redis)
        except click.ClickException as error:
            raise click.ClickException(f"reset on this host only: {error.message}") from None
        finally:  # last, or a reply from Redis could drain the bucket again
            (peek or record).refill()
        where = "every host" if guard.description["redis"] else "this host"
    say(f"Reset {'that key' if key else 'every key'} of {owner} on {where}.")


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
