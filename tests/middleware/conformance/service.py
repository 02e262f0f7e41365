"""What the three apps have in common: one guard, and the settings of their views' limits."""

from pathlib import Path

from pyguard import Guard, Overload, Rule
from tests.support.queues import hide_queue

TOUCHY = {"min_calls": 1, "recovery": 3600}
LOGIN = {"rate": "2/day", "name": "login", "charge_when": lambda status: status == 401}
REPORT = {"rate": "1/day", "name": "report", "key": "user"}

guard = Guard(
    "conformance",
    rules=[
        Rule("address", rate="1000/day"),
        Rule("five", path="/open/five", rate="5/day", key="global"),
        Rule("item", path="/open/item/<id>", rate="1/day"),
        Rule("closed", path=["/open/closed", "/healthz"], rate="0/day"),
        Rule("fragile", path=["/fail", "/refuse"], breaker=TOUCHY),
    ],
    exempt=["/healthz"],
    trusted_proxies=["127.0.0.1"],
    overload=Overload(max_wait=100, cpu=None, memory=None),
    max_keys=1000,
)
hide_queue(guard)
guard.block("203.0.113.0/24")
quota = guard.limiter("quota", "0/day")


def is_released():
    return Path("released").exists()
