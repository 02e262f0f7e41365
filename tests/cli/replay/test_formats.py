import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard.cli.replay.formats import FORWARDED_FOR, Parser
from pyguard.cli.replay.times import parse_time
from tests.cli.replay.logs import ANN, BOB, NOON, as_json, combined, rule, top

TIME = "[02/Mar/2026:12:00:00 +0000]"
SECONDS = int(NOON.timestamp())
REQUEST = '"POST /a?k=v HTTP/1.1"'
EXACT = rule(rate="1/day", path="/a", methods="POST", key=["ip", "query:k"])
BEHIND_A_PROXY = 'trusted_proxies = ["10.0.0.0/8"]\n'

TEXT_LINES = {
    "common": f"{ANN} - - {TIME} {REQUEST} 200 5",
    "a user with spaces": f'{ANN} - ann - [x] \\"lee {TIME} {REQUEST} 200 5 "-" "-"',
    "an identity": f"{ANN} ident - {TIME} {REQUEST} 200 -",
    "vhost_combined": f'shop.example:443 {ANN} - - {TIME} {REQUEST} 200 5 "-" "-"',
    "a port": f"{ANN}:54321 - - {TIME} {REQUEST} 200 -",
    "a whole URL": f'{ANN} - - {TIME} "POST http://shop.example/a?k=v HTTP/1.1" 200 5',
    "more spaces": f'{ANN} - - {TIME} "POST  /a?k=v  HTTP/1.1" 200 5',
    "no protocol": f'{ANN} - - {TIME} "POST /a?k=v" 200 5',
    "more columns": f'{ANN} - - {TIME} {REQUEST} 200 5 "-" "a b" 0.003 rt=1 "x"',
    "a last backslash": f'{ANN} - - {TIME} {REQUEST} 200 5 "-" "agent\\"',
    "spaces around": f"  {ANN} - - {TIME} {REQUEST} 200 5 \t",
}
JSON_LINES = {
    "nginx": {"time_local": TIME[1:-1], "remote_addr": ANN, "request": REQUEST[1:-1]},
    "nginx, in parts": {"msec": f"{SECONDS}.000", "remote_addr": ANN, "request_method": "POST"}
    | {"uri": "/a", "args": "k=v"},
    "Caddy": {"ts": SECONDS, "request": {"remote_ip": ANN, "method": "POST", "uri": "/a?k=v"}},
    "Traefik": {"StartUTC": "2026-03-02T12:00:00.000000001Z", "time": "2026-03-02T12:00:09Z"}
    | {"ClientHost": ANN, "RequestMethod": "POST", "RequestPath": "/a?k=v"},
    "Envoy": {"start_time": "2026-03-02T12:00:00.000Z", "downstream_remote_address": f"{ANN}:80"}
    | {"method": "POST", "path": "/a?k=v"},
    "Cloudflare": {"EdgeStartTimestamp": SECONDS * 10**9, "ClientIP": ANN}
    | {"ClientRequestMethod": "POST", "ClientRequestURI": "/a?k=v"},
    "Google Cloud": {
        "@timestamp": "2026-03-02T12:00:00Z",
        "httpRequest": {"remoteIp": ANN, "requestMethod": "POST", "requestUrl": "https://h/a?k=v"},
    },
}
LINES = TEXT_LINES | {name: json.dumps(record) for name, record in JSON_LINES.items()}


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_line_gives_its_time_client_method_path_and_query(replay, line):
    found = replay(EXACT, [line] * 2, options=["--show-keys"])
    assert (top(found), found["to"]) == ({f"{ANN} v": 1}, NOON.isoformat())


@pytest.mark.parametrize(
    "text",
    [
        "02/Mar/2026:13:30:00.25 +0130",
        "[02/MAR/2026:07:00:00.250 -0500]",
        "2026-03-02T12:00:00.25Z",
        "2026-03-02 12:00:00,250",
        "2026-03-02 13:00:00.25 +01:00",
        f"{SECONDS}.25",
        f"{SECONDS}250",
        f"{SECONDS}250000",
        f"{SECONDS}250000000",
    ],
)
def test_spellings_of_a_time_agree(text):
    assert parse_time(text) == SECONDS * 10**6 + 250_000


@pytest.mark.parametrize(
    "text",
    ["", "0", "nan", "1e999", "02/03/2026 12:00", "30/Feb/2026:12:00:00", "9999-01-01 00:00"],
)
def test_what_is_no_time_is_rejected(text):
    with pytest.raises(ValueError, match="not a date"):
        parse_time(text)


def nginx_escaped(data):
    return b"".join(
        b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\x%02X" % byte
        for byte in data
    )


def apache_escaped(data):
    short = dict(zip(b'"\\\b\n\r\t\v', b'"\\bnrtv', strict=True))
    return b"".join(
        b"\\%c" % short[byte] if byte in short else nginx_escaped([byte]).lower()
        if not 32 <= byte < 127 else b"%c" % byte
        for byte in data
    )  # fmt: skip


AWKWARD = st.lists(st.sampled_from([b'"', b"\\", b" ", b"x22", b'] "', b" [", b"n"]) | st.binary())


@pytest.mark.parametrize("escaped", [nginx_escaped, apache_escaped])
@given(user=AWKWARD, referer=AWKWARD, agent=AWKWARD)
def test_escaped_columns_give_the_bytes_that_were_sent(escaped, user, referer, agent):
    user, referer, agent = (b"u" + b"".join(each) for each in (user, referer, agent))
    line = b'%b - %b %b "GET / HTTP/1.1" 200 5 "%b" "%b" "%b"' % (
        *(ANN.encode(), escaped(user), TIME.encode()),
        *(escaped(referer), escaped(agent), BOB.encode()),
    )
    found = Parser(["header:referer", "header:user-agent"], {}).parse(line)
    assert (found["client"], found["time"], found[FORWARDED_FOR]) == (ANN, TIME[1:-1], BOB)
    assert found["header:referer"].encode("latin-1") == referer
    assert found["header:user-agent"].encode("latin-1") == agent


@pytest.mark.parametrize(
    "line",
    [
        combined(client="10.0.0.1", more=f' "{BOB}, {ANN}, 10.0.0.2"'),
        combined(client="10.0.0.1", more=f' "forged, {ANN}"'),
        combined(client=f"{BOB}, {ANN}, 10.0.0.1"),
        as_json(client="10.0.0.1", http_x_forwarded_for=ANN),
        as_json(client="10.0.0.1", request={"headers": {"X-Forwarded-For": [BOB, ANN]}}),
        combined(client=ANN, more=f' "{BOB}"'),
    ],
)
def test_client_is_found_behind_trusted_proxies(replay, line):
    found = replay(BEHIND_A_PROXY + rule(), [line] * 3)
    assert (top(found), found["notes"]) == ({ANN: 1}, [])


@pytest.mark.parametrize(
    ("hop", "client"), [(f"{ANN}:5123", ANN), ("[2001:db8::1]:5123", "2001:db8::/64")]
)
def test_forwarded_address_with_a_port_is_read_once_that_log_has_had_a_bare_one(
    replay, hop, client
):
    lines = [combined(client="10.0.0.1", more=f' "{each}"') for each in (BOB, hop, hop, hop)]
    upstreams = [combined(1, client="10.0.0.2", more=' "192.0.2.9:8000"')] * 4
    assert top(replay(BEHIND_A_PROXY + rule(), lines, upstreams)) == {client: 1, "10.0.0.2": 2}


@given(AWKWARD)
def test_json_in_nginxs_default_escapes_gives_the_bytes_that_were_sent(pieces):
    sent = b"u" + b"".join(pieces)
    found = Parser(["header:key"], {}).parse(b'{"key": "%b"}' % nginx_escaped(sent))
    assert found["header:key"].encode("latin-1") == sent


def test_backslash_that_json_escapes_is_no_start_of_nginxs_escape():
    line = json.dumps({"key": r"\x41"}).encode()
    assert Parser(["header:key"], {}).parse(line) == {"header:key": r"\x41"}


def test_client_header_is_read(replay):
    settings = BEHIND_A_PROXY + 'client_header = "CF-Connecting-IP"\n'
    line = as_json(client="10.0.0.1", headers={"cf-connecting-ip": ANN})
    assert top(replay(settings + rule(), [line] * 3)) == {ANN: 1}


@pytest.mark.parametrize("more", ["", " 0.003", " -", ' "10.0.0.9:8000"'])
def test_log_without_the_proxys_header_is_noted(replay, more):
    found = replay(BEHIND_A_PROXY + rule(), [combined(client="10.0.0.1", more=more)] * 3)
    assert top(found) == {"10.0.0.1": 1}
    assert "1.log has no header:x-forwarded-for" in found["notes"][0]


def test_forwarded_for_without_trusted_proxies_is_noted(replay):
    found = replay(rule(), [combined(client="10.0.0.1", more=f' "{ANN}"')] * 3)
    assert top(found) == {"10.0.0.1": 1}
    assert "trusted_proxies is not set" in found["notes"][0]


def test_field_names_a_column(replay):
    lines = [combined(more=f' 0.1 "{key}"') for key in "aaab---"]
    options = ["--field", "Header: X_Api_Key = 11", "--show-keys"]
    found = replay(rule(key="header:X-Api-Key"), lines, options=options)
    assert top(found) == {"a": 1, f"{ANN} (no header:X-Api-Key)": 1}


def test_field_names_a_member_of_json(replay):
    line = json.dumps({"at": SECONDS, "ip": BOB, "net": {"peer": ANN}, "path": "/"})
    options = ["--field", "time=at", "--field", "client=net.peer"]
    assert top(replay(rule(), [line] * 3, options=options)) == {ANN: 1}


@pytest.mark.parametrize(
    "field", ["time", "when=3", "header:=10", "client=1", "path=" + "9" * 5000]
)
def test_bad_field_is_a_usage_error(run, field):
    assert "--field" in run(rule(), [combined()], options=["--field", field]).failure


@pytest.mark.parametrize(
    ("settings", "record", "lacked"),
    [
        ({}, {}, "client"),
        ({"key": "global", "methods": "GET"}, {}, "method"),
        ({"key": "query:k"}, {}, "query"),
        ({"key": "cookie:id"}, {"headers": {"Cookie": ["REDACTED"]}}, "header:cookie"),
    ],
)
def test_field_that_json_lacks_is_not_guessed(replay, settings, record, lacked):
    found = replay(rule(**settings), [json.dumps({"ts": SECONDS, "path": "/"} | record)] * 3)
    assert f"1.log has no {lacked};" in found["not_replayed"]["r"]


def test_requests_with_no_address_and_options_are_noted(replay):
    found = replay(rule(), [combined(client=it, method="OPTIONS") for it in ("", "-", "a.example")])
    assert top(found) == {"(no address)": 1}
    assert ["one client: 3" in found["notes"][0], "charged: 3" in found["notes"][1]] == [True, True]
