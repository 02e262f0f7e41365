"""The customers and their plans. A real service has them in a database, with passwords hashed."""

import hmac
from typing import NamedTuple

from pyguard import Guard, Request


class Account(NamedTuple):
    name: str
    password: str
    api_key: str
    plan: str


ACCOUNTS = [
    Account("ann", "ann-password", "ann-key", plan="3/month"),
    Account("bob", "bob-password", "bob-key", plan="1000/month"),
]
BY_NAME = {account.name: account for account in ACCOUNTS}
BY_KEY = {account.api_key: account for account in ACCOUNTS}


def log_in(name: str, password: str) -> Account | None:
    account, given = BY_NAME.get(name), password.encode(errors="replace")
    return account if account and hmac.compare_digest(given, account.password.encode()) else None


def account_of(request) -> Account | None:
    """The account of a request, be it Flask's, Django's or the guard's."""
    return BY_KEY.get(request.headers.get("X-Api-Key", ""))


def plan_of(request: Request) -> str | None:
    """An unknown key has no rate, so an invented one takes no bucket. The view answers it 401."""
    account = account_of(request)
    return account.plan if account else None


def usage_of(guard: Guard, account: Account) -> dict[str, object]:
    quota = guard.buckets("plan").peek(account.api_key, rate=account.plan)
    return {"plan": account.plan, "left": quota.remaining, "resets_in": round(quota.reset_after)}
