"""Workers of the last release share a breaker with ours."""

from contextlib import suppress

from pyguard import Guard


def test_hung_calls_open_it_for_released_workers_and_reset_closes_it(released):
    released.run("breaker = Guard('shop', max_keys=100).breaker('b', min_calls=2, recovery='1h')")
    with Guard("shop", max_keys=100) as guard:
        breaker = guard.breaker("b", min_calls=2, recovery="1h")
        released.run("with breaker.permit() as permit: permit.fail()")
        with suppress(KeyboardInterrupt), breaker.permit():
            raise KeyboardInterrupt
        assert released.eval("str(breaker.state)") == "open"
        breaker.reset()
        assert released.eval("str(breaker.state)") == "closed"


def test_released_workers_do_not_take_a_calls_start_for_its_deadline(released):
    with Guard("shop", max_keys=100) as guard, guard.breaker("b", min_calls=1).permit():
        released.run("b = Guard('shop', max_keys=100).breaker('b', min_calls=1, slow='1ms')")
        assert released.eval("str(b.state)") == "closed"
