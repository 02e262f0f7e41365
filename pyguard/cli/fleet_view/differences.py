"""Finds how each host's rules differ from those that most hosts have."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pyguard._control.reports import State
from pyguard.cli.fleet_view.shapes import KINDS
from pyguard.cli.fleet_view.survey import Host
from pyguard.cli.preview import DEFAULTS
from pyguard.cli.text import setting_text
from pyguard.config.errors import show

T = TypeVar("T", bound=Hashable)
Settings = frozenset[tuple[str, str]]

_MOST = 20  # for one host
_LONGEST_VALUE = 100


def _usual(values: Mapping[str, T]) -> T:
    """The commonest value. Of several, the first host's."""
    return Counter(values.values()).most_common(1)[0][0]


def _published(hosts: Sequence[Host]) -> Iterator[tuple[str, str]]:
    """An idle host is left out: it fetches the published rules at its next request."""
    checksums = {it.id: it.report["published"] for it in hosts if it.state == State.RUNNING}
    usual = _usual(checksums) if checksums else 0
    for host, checksum in checksums.items():
        if checksum != usual and checksum and usual:
            yield host, "the published rules are not those of the others"
        elif checksum != usual:
            has, have = ("", "none") if checksum else ("no ", "some")
            yield host, f"{has}published rules apply, where others have {have}"


def _describe(kind: str, own: Settings | None, usual: Settings | None) -> Iterator[str]:
    if own is None or usual is None:
        yield "is missing" if own is None else "is not on the others"
        return
    for setting in sorted({setting for setting, _ in own ^ usual}):
        default = setting_text(DEFAULTS[kind].get(setting))
        has, have = (dict(each).get(setting, default) for each in (own, usual))
        if max(len(has), len(have)) > _LONGEST_VALUE:
            yield f"has another {setting}"
        else:
            yield f"has {setting} {has}, where others have {have}"


def _in_code(hosts: Sequence[Host]) -> Iterator[tuple[str, str]]:
    for part, kind in KINDS.items():
        # A host with no rules at all runs something else, such as the service's jobs.
        tables: dict[str, Any] = {
            it.id: it.report["code"][part] for it in hosts if it.report.get("code", {}).get(part)
        }
        for name in dict.fromkeys(name for its in tables.values() for name in its):
            # Only rules are all known from the start. The rest come as the code reaches them.
            settings = {
                host: frozenset(its[name].items()) if name in its else None
                for host, its in tables.items()
                if name in its or part == "rules"
            }
            usual = _usual(settings)
            for host, own in settings.items():
                for text in _describe(kind, own, usual) if own != usual else ():
                    yield host, f"{kind} {show(name)} {text}"


def differences(hosts: Sequence[Host], this_host: str | None) -> dict[str, list[str]]:
    """Sentences, by host's id. Where hosts are evenly split, this one is taken to be usual."""
    counted = sorted((it for it in hosts if it.is_counted), key=lambda it: it.id != this_host)
    found: dict[str, list[str]] = {host.id: [] for host in hosts}
    for compare in _published, _in_code:
        for host, text in compare(counted):
            if len(found[host]) < _MOST:
                found[host].append(text)
    return found
