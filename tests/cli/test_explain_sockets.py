from pyguard import Rule


def test_handshake_meets_the_rules_for_sockets_and_for_get(cli, make_client):
    rules = [Rule(name, methods=name, rate="5/day") for name in ("websocket", "get", "post")]
    client = make_client(*rules)

    def matched(method):
        return [rule["name"] for rule in cli("explain", method, "/", "--json").json["rules"]]

    assert (matched("websocket"), matched("GET")) == (["websocket", "get"], ["get"])
    assert client.guard.stats()["rules"]["websocket"]["served"] == 0
