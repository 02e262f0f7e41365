"""What goes wrong, and when. It depends on nothing but the seed."""

import random
from typing import NamedTuple

HOSTS = "abc"

# Each fault, and what it happens to. Two that happen to the same thing are never in one storm.
KINDS = {
    "kill a worker": "a worker's life",
    "freeze a worker": "a worker's time",
    "reload the server": "the server",
    "upgrade pyguard": "the release",
    "restart Redis": "Redis",
    "partition Redis": "Redis",
    "stall Redis": "Redis",
    "fail over Redis": "Redis",
    "crash Redis's primary": "Redis",
    "restart ZooKeeper": "ZooKeeper",
    "partition ZooKeeper": "ZooKeeper",
    "push rules": "rules",
    "fail the engine": "engine",
    "hang the engine": "engine",
}
REPLACE_WORKERS = {"kill a worker", "reload the server", "upgrade pyguard"}
FAILOVERS = {"fail over Redis", "crash Redis's primary"}
LOSE_DATA = {"restart Redis", *FAILOVERS}
_INSTANT = {"kill a worker", "reload the server", "push rules"}


class Pace(NamedTuple):
    faults: tuple[int, int]  # the fewest and the most in a storm, as far as the deck allows
    spread: float  # the seconds within which they begin
    lasting: tuple[float, float]  # 15 s outlasts a session of ZooKeeper's
    calm: float  # seconds of load with no fault, after each storm
    rollout: tuple[str, ...]  # the hosts that each of the first storms upgrades


USUAL = Pace(faults=(1, 4), spread=4, lasting=(0.5, 15), calm=3, rollout=tuple(HOSTS))
BRISK = Pace(faults=(7, 7), spread=1, lasting=(1.5, 2.5), calm=0.5, rollout=(HOSTS,))


class Fault(NamedTuple):
    kind: str
    hosts: str
    after: float  # seconds into its storm
    lasting: float
    seed: int  # for the choices that are left: which worker, which rules
    silent: bool = False  # a partition that swallows packets, and does not reset connections

    def __str__(self):
        where = "" if self.hosts == HOSTS else f" on {' and '.join(self.hosts)}"
        how_long = f" for {self.lasting:.1f} s" if self.lasting else ""
        return self.kind + where + how_long + ", silently" * self.silent


def elder(seed):
    """The host whose workers only an upgrade replaces, so that whatever they leak adds up."""
    return HOSTS[seed % len(HOSTS)]


def storms(seed, pace, setup):
    """Lists of faults, without end. No kind comes again until every kind has come."""
    chance = random.Random(seed)
    rollout = list(pace.rollout) if setup.upgrades else []
    while True:
        deck = chance.sample(setup.kinds, len(setup.kinds))
        while deck:
            kinds = list({KINDS[kind]: kind for kind in deck}.values())
            kinds = kinds[: chance.randint(*pace.faults)]
            deck = [kind for kind in deck if kind not in kinds]
            storm = [_fault(kind, chance, pace, elder(seed)) for kind in kinds]
            if rollout:
                upgrade = _fault("upgrade pyguard", chance, pace, elder(seed))
                storm.append(upgrade._replace(hosts=rollout.pop(0)))
            yield storm


def _fault(kind, chance, pace, spared):
    is_partition = kind.startswith("partition")
    if is_partition or kind == "stall Redis":
        hosts = "".join(sorted(chance.sample(HOSTS, chance.randint(1, len(HOSTS)))))
    elif kind in REPLACE_WORKERS:
        hosts = chance.choice(HOSTS.replace(spared, ""))
    elif kind in ("freeze a worker", "push rules"):
        hosts = chance.choice(HOSTS)
    else:
        hosts = HOSTS
    return Fault(
        kind,
        hosts,
        after=chance.uniform(0, pace.spread),
        lasting=0 if kind in _INSTANT else chance.uniform(*pace.lasting),
        seed=chance.getrandbits(32),
        silent=is_partition and chance.random() < 0.5,
    )
