"""Which bucket a request is charged to."""

import uuid

import pytest

from pyguard import Rule

OTHER = "198.51.100.2"
ID = uuid.UUID("a2345678-1234-5678-1234-56781234567f")


def keyed(key, **settings):
    return Rule("one", rate="1/minute", key=key, **settings)


def ask(source, value):
    return {
        "header": {"headers": {"K": value}},
        "query": {"target": f"/?a=b&k={value}"},
        "cookie": {"headers": {"Cookie": f"a=b; k={value}"}},
        "param": {"target": f"/{value}"},
    }[source]


@pytest.mark.parametrize("source", ["header", "query", "cookie", "param"])
def test_key_follows_its_value_from_any_address_and_is_case_sensitive(serve, source):
    client = serve(keyed(f"{source}:k", path="/<k>" if source == "param" else None))
    assert [client.get(**ask(source, value)).status for value in "aAb"] == [200] * 3
    assert client.get(**ask(source, "a"), peer=OTHER).status == 429


@pytest.mark.parametrize("source", ["header", "query", "cookie"])
def test_missing_key_is_the_address_in_a_namespace_of_its_own(serve, source):
    client = serve(keyed(f"{source}:k"))
    assert client.get(**ask(source, OTHER)).status == 200
    assert [client.get().status, client.get(peer=OTHER).status] == [200, 200]
    assert [client.get().status, client.get(**ask(source, "")).status] == [429, 429]


@pytest.mark.parametrize(
    ("source", "plain", "spellings"),
    [
        ("header", "a", [" a\t"]),
        ("query", "a+b", ["a%20b", "%61+b", "a+b&k=x", "x&k=a+b", "&%6B=a+b"]),
        ("cookie", "a", ['"a"', r'"\141"', " a ", " " * 99 + '"a"; k=x', "a; k=x", "x; k=a"]),
        ("param", "7", ["007", "+7", "7.0", "%D9%A7", "7%0A", "%207"]),
        ("param", "7", ["7.json", "007.pdf/", "7.json%0A", "7%FF"]),
        ("param", "ann.lee", ["ann.lee.json", "ann.lee.api.json/", "ann.lee%0A"]),
        ("param", "1.5", ["1.5.json", "01.5", "1.50", "+1.500"]),
        ("param", str(ID), [ID.hex, str(ID).upper(), ID.urn, f"{{{ID}}}", f"{ID}.pdf"]),
    ],
)
def test_spellings_that_an_app_reads_alike_share_a_bucket(serve, source, plain, spellings):
    client = serve(keyed(f"{source}:k", path="/<k>" if source == "param" else None))
    assert client.get(**ask(source, plain)).status == 200
    assert [text for text in spellings if client.get(**ask(source, text)).status != 429] == []


def test_different_numbers_in_a_path_are_different_keys(serve):
    client = serve(keyed("param:k", path="/<k>"))
    values = ["0", "1", "-1", "10", "1.5", "1.05", "15", "0.5", "-0.5", "1.5.0", "9" * 5000]
    assert [value for value in values if client.get(f"/{value}").status != 200] == []


def test_dots_in_a_name_keep_clients_apart(serve):
    client = serve(keyed("param:k", path="/<k>/*"))
    values = ["ann", "ann.lee", "ann.roe", "a@b.com", "a@b.org", "1.2.3.4", "1.2.3.5", "1", "1.e5"]
    values += ["ann.json/posts", ".json", ".api", "%0A"]
    assert [value for value in values if client.get(f"/{value}").status != 200] == []


def test_param_can_be_the_rest_of_the_path(serve):
    client = serve(keyed("param:k", path="/f/<path:k>"))
    assert [client.get(path).status for path in ("/f/a/b", "/f/a", "/f/a//b/")] == [200, 200, 429]


def test_global_key_is_shared_by_all(serve):
    client = serve(keyed("global"))
    assert [client.get().status, client.get(peer=OTHER).status] == [200, 429]


def test_callable_can_fold_keys(serve):
    client = serve(keyed(lambda request: request.headers["K"].lower()))
    names = ["a@example.test", "A@Example.test"]
    assert [client.get(headers={"K": name}).status for name in names] == [200, 429]


@pytest.mark.parametrize(
    "key", [["header:A", "header:B"], lambda r: (r.headers["A"], r.headers["B"])]
)
def test_parts_of_a_key_never_run_together(serve, key):
    client = serve(keyed(key))
    pairs = [("a:b", "c"), ("a", "b:c"), ("ab", "c"), ("a", "bc"), ("c", "ab"), ("", "c")]
    pairs += [("c", ""), ("a:b", "c")]
    assert [client.get(headers={"A": a, "B": b}).status for a, b in pairs] == [200] * 7 + [429]


@pytest.mark.parametrize("value", [0, 7, b"\xff", "\ud800", ID, ("a", 1), "x" * 65536], ids=type)
def test_callable_may_return_any_plain_value(serve, value):
    client = serve(keyed(lambda request: value))
    assert [client.get().status, client.get(peer=OTHER).status] == [200, 429]


@pytest.mark.parametrize(
    ("key", "logged"),
    [
        (lambda r: None, 0),
        (lambda r: "", 0),
        (lambda r: object(), 1),
        (lambda r: int(r.headers["K"]), 1),
    ],
)
def test_callable_without_a_usable_key_falls_back_to_the_address(serve, caplog, key, logged):
    client = serve(keyed(key))
    assert client.statuses(2, headers={"K": "hunter2"}) == [200, 429]
    assert client.get(peer=OTHER).status == 200
    assert ['rule "one": key' in message for message in caplog.messages] == [True] * logged
    assert "hunter2" not in caplog.text
