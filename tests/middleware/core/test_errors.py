"""Which errors count as refusals."""

import pytest
from werkzeug.exceptions import HTTPException, NotFound

from pyguard import RateLimited
from pyguard.middleware._core.errors import is_client_error, refusal_in


@pytest.mark.parametrize(("kind", "is_clients"), [(NotFound, True), (HTTPException, False)])
def test_http_error_made_of_a_refusal_is_no_refusal_even_without_a_status(kind, is_clients):
    error = kind()
    error.__cause__ = RateLimited()
    assert refusal_in(error) is None
    assert is_client_error(error) is is_clients
