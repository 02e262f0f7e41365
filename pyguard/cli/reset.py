"""``pyguard reset``: refills buckets, and lifts bans."""

import click

from pyguard._native.gate.peek import Peek
from pyguard._native.shm.records import Record, key_segment
from pyguard.cli import options
from pyguard.cli.given_key import peek_at, rate_option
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


@click.command()
@click.argument("rule")
@click.argument("key", nargs=-1)
@click.option("--limiter", is_flag=True, help="RULE is a limiter, though a rule has its name.")
@click.option("--client", metavar="ADDRESS", help='The client address, for a KEY of "".')
@rate_option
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

    KEY is what the rule counts by: an address, a header's value. Give one for each part of it,
    or the fingerprint that status shows.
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
            peek = peek_at(guard, kind, known, key, client, rate)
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
