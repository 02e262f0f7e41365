"""What a closed breaker adds to a call that succeeds."""

import circuitbreaker
import pybreaker
import pytest

from benchmarks.report import Added, Row, at_least


def added(name):
    return Added(f"call, {name}", "call, bare")


ROWS = [
    Row(
        "Breaker's added cost, against circuitbreaker",
        added("pyguard"),
        added("circuitbreaker"),
        at_least(6),
    ),
    Row("Breaker's added cost, against pybreaker", added("pyguard"), added("pybreaker")),
    Row("Breaker's added cost, with concurrency and slow", added("pyguard capped")),
]

DECORATORS = {
    "bare": lambda _: lambda function: function,
    "pyguard": lambda guard: guard.breaker("bench"),
    "pyguard capped": lambda guard: guard.breaker("bench", concurrency=10, slow=30),
    "circuitbreaker": lambda _: circuitbreaker.CircuitBreaker(),
    "pybreaker": lambda _: pybreaker.CircuitBreaker(),
}


def echo(value):
    return value


@pytest.mark.parametrize("name", DECORATORS)
def test_call(time_statement, make_guard, name):
    function = DECORATORS[name](make_guard())(echo)
    time_statement(f"call, {name}", "function(1)", function=function)
    assert function(1) == 1
