"""The result of a replay as plain data, with a note for each thing that makes it less sure."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from pyguard.cli.replay.formats import FORWARDED_FOR, header_field
from pyguard.cli.replay.keys import HIDDEN
from pyguard.cli.replay.run import Replay
from pyguard.cli.replay.tally import Tally
from pyguard.cli.replay.times import as_date
from pyguard.config.durations import SECOND

_MAY_BE_A_KEY = re.compile(r"(?<==)[^\s&;\"]+|[\w+-]{20,}")
_SHORT_PERIOD = 10 * SECOND


def first_unreadable(replay: Replay, *, show_keys: bool) -> dict[str, Any] | None:
    for log in replay.logs:
        if line := log.first_unreadable:
            text = line.text if show_keys else _MAY_BE_A_KEY.sub(HIDDEN, line.text)
            return {"log": log.file.name, "line": line.number, "reason": line.reason, "text": text}
    return None


def _lacked(replay: Replay, tally: Tally) -> str | None:
    """Say which fields the logs lack for a rule, if they lack any."""
    logs = [
        log
        for place, log in enumerate(replay.logs)
        if tally.lacking[place] or (log.fields and not tally.fields <= log.fields)
    ]
    if not logs:
        return None
    fields = {field for log in logs for field in tally.fields - log.fields}
    where = logs[0].file.name + (f" (and {len(logs) - 1} more)" if logs[1:] else "")
    if not fields:
        return f"the first part of {where} has no {' or '.join(sorted(tally.fields))}"
    return f"{where} has no {' or '.join(sorted(fields))}; if it is logged, give its --field"


def _notes_on_logs(replay: Replay) -> Iterator[str]:
    settings = replay.plan.settings
    wanted = header_field(settings.client_header) if settings.client_header else FORWARDED_FOR
    for log in replay.logs:
        if log.file.damage:
            yield f"{log.file.name} is read only in part: {log.file.damage}."
        if any(settings.trusted_proxies) and log.fields and wanted not in log.fields:
            yield (
                f"{log.file.name} has no {wanted}, so its addresses are taken for the clients'. "
                "If they are a proxy's, all of its clients count as one. If it is logged, give its "
                "--field."
            )
    if replay.has_forwarded and not any(settings.trusted_proxies):
        yield "X-Forwarded-For is logged, but ignored because trusted_proxies is not set."
    if replay.late:
        yield (
            f"Lines left out as too far out of order: {replay.late:,}. Give each log as an "
            "argument of its own, with its oldest line first."
        )
    if replay.without_address:
        yield f"Requests with no address, which count as one client: {replay.without_address:,}."
    if replay.options:
        yield (
            f"OPTIONS requests charged: {replay.options:,}. A live guard refunds those that are "
            "CORS preflights."
        )


def _notes_on_rule(replay: Replay, tally: Tally) -> Iterator[str]:
    if tally.lacking:
        yield f"requests left out: {tally.lacking.total():,}, as {_lacked(replay, tally)}"
    if tally.requests and not tally.has_had_value:
        yield "no request in the logs has its key, so each is counted by its address"
    if (one_in := tally.sample.one_in) > 1:
        yield (
            f"its clients and lowest rate are estimated from 1 client in {one_in:,}, a sample of "
            f"{len(tally.sample.clients):,}"
        )
    if missed := tally.most_refused.missed:
        yield f"it refused so many clients that a client's count may be short by {missed:,}"
    is_short = any(rate.period < _SHORT_PERIOD for rate in tally.rule._parsed.rates)
    is_fine_grained = (is_short or tally.rule.burst) and not tally.rule._parsed.zone
    if is_fine_grained and tally.requests and not replay.has_fractions:
        yield "the logs have whole seconds, so each second's requests arrive at once"


def results(replay: Replay, spare: Fraction, rows: int, *, show_keys: bool) -> dict[str, Any]:
    stats, left_out, rules = replay.parts.snapshot(), dict(replay.plan.left_out), {}
    notes = [*replay.plan.notes, *_notes_on_logs(replay)]
    for tally in replay.tallies:
        name = tally.rule.name
        is_possible = tally.requests or any(tally.fields <= log.fields for log in replay.logs)
        if not is_possible:
            left_out[name] = _lacked(replay, tally) or ""
            continue
        rules[name] = tally.summary(spare, rows, show_keys=show_keys)
        rules[name]["bans"] = stats["refusals"][name]["bans"]
        notes += [f"Rule {name}: {note}." for note in _notes_on_rule(replay, tally)]
    if evictions := stats["keys"]["evictions"]:
        notes.append(
            f"Buckets evicted from a full table, as on a live host: {evictions:,}. Raise max_keys."
        )
    requests, blocked = stats["requests"], stats["blocks"]["refused"]
    return {
        "from": as_date(replay.first).isoformat(),
        "to": as_date(replay.last).isoformat(),
        "lines": {
            "total": sum(log.lines for log in replay.logs),
            "unreadable": sum(log.unreadable for log in replay.logs),
            "late": replay.late,
            "first_unreadable": first_unreadable(replay, show_keys=show_keys),
        },
        "requests": {
            "total": requests["served"] + requests["refused"] + requests["exempt"],
            "served": requests["served"],
            "refused": requests["refused"] - blocked,
            "blocked": blocked,
            "exempt": requests["exempt"],
        },
        "spare": float(spare),
        "rules": rules,
        "not_replayed": left_out,
        "notes": notes,
    }
