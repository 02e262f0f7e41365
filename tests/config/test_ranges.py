"""A blocked range has one stored form, however it is spelled."""

from ipaddress import IPv6Network, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard.config.ranges import parse_range, range_text

PIECES = [*"./:% -+_²٣\0\ud80001", "::", "10.0.0.0", "ffff:", "/8", "/128", "255.0.0.0", "9" * 30]


@given(st.ip_addresses(), st.data())
def test_spellings_of_a_range_agree(address, data):
    length = data.draw(st.integers(1, address.max_prefixlen))
    network = ip_network((address, length), strict=False)
    if network == IPv6Network("::ffff:0:0/96"):
        with pytest.raises(ValueError, match="everyone"):
            parse_range(network)
        return
    packed = parse_range(network)
    assert parse_range(f" {network.exploded.upper()}\r\n") == packed
    assert parse_range(range_text(packed)) == packed


@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_any_text_is_a_range_that_reads_back_or_is_rejected_with_advice(text):
    try:
        packed, advice = parse_range(text, 64), None
    except ValueError as error:
        advice = str(error)
    assert "; give " in advice if advice else parse_range(range_text(packed)) == packed
