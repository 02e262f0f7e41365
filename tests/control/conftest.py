import pytest


@pytest.fixture
def make_guard(make_guard, state_dir):
    """The guards of a test are workers of one host."""
    return lambda *rules, **options: make_guard(*rules, state_dir=state_dir, **options)
