"""The rules that are pushed, and the limits that hold under every release of them."""

import random

from examples.scan_service.engine import SCAN_SECONDS
from tests.soak.bounds import Limit

FLOOD_PATH = "/flood"  # no view has it, so a 404 is an admission, and a cheap one
GUESS_PATH = "/guess"  # the same
BAN_SECONDS = 86400

DEVICE = Limit(burst=20, rate=2000 / 86400)
# Fast enough to be leased, at a cost that lets a light load drain it.
FLOOD = Limit(burst=20, rate=100, cost=4, lease=0.25, shared=True)
# Two slots, each held for as long as the engine takes.
FULL_SCANS = Limit(burst=0, rate=2 / SCAN_SECONDS)


def marker(release):
    """The name of a rule that only this release has. Clients see it in their headers."""
    return f"release-{release}"


def text_of(release, *, has_bans):
    """A new rule, the others in any order, and the code's ``device`` left or given a new count."""
    chance = random.Random(release)
    rules = [
        f'name = "{marker(release)}"\npath = "/scan/*"\nrate = "90/second"\nburst = 100_000',
        f'name = "flood"\npath = "{FLOOD_PATH}"\nkey = "global"\n'
        f'rate = "{FLOOD.rate}/second"\nburst = {FLOOD.burst}\ncost = {FLOOD.cost}',
        'name = "upload"\npath = "/upload"\nkey = "global"\nrate = "3/second"\nconcurrency = 3',
    ]
    if has_bans:  # its bucket refills at once, so only a ban keeps a client out
        rules.append(
            f'name = "guess"\npath = "{GUESS_PATH}"\nkey = "header:X-Device-Id"\n'
            f'rate = "2/second"\nburst = 1\nban = {BAN_SECONDS}'
        )
    if count := chance.choice([None, 500, 2000]):
        rules.append(
            'name = "device"\npath = "/scan/*"\nkey = "header:X-Device-Id"\n'
            f'rate = "{count}/day"\nburst = {DEVICE.burst}'
        )
    chance.shuffle(rules)
    return "".join(f"[[rules]]\n{rule}\n" for rule in rules)
