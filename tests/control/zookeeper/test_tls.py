"""Whom a worker and the command trust, and what they show of themselves."""

import pytest

from pyguard.cli import main
from tests.control.fleet.hosts import connected
from tests.support.certificates import self_signed
from tests.support.programs import HOST
from tests.support.waiting import wait_until

GEVENT = "import gevent.monkey; gevent.monkey.patch_all()\n"
LOG = """
import logging, time
lines = []
logging.getLogger("pyguard").addFilter(lambda record: lines.append(record.getMessage()))
"""
OUTCOME = "time.sleep(0.05) or guard.stats()['zookeeper']['connected'] or ' '.join(lines)"


@pytest.fixture(scope="module")
def server(tls_zookeeper, tmp_path_factory):
    tls_zookeeper.other = self_signed(tmp_path_factory.mktemp("tls"), "other", f"IP:{HOST}")
    return tls_zookeeper


def settings(server, case, monkeypatch):
    """The options, and what is logged if they must not connect."""
    monkeypatch.setenv("SSL_CERT_FILE", server.own)  # the system trusts the server's CA
    good = {"hosts": f"{HOST}:{server.spare_port}", "use_ssl": True, "ca": server.own}
    pair = good | {"certfile": server.own, "keyfile": server.own}
    misnamed = pair | {"hosts": f"localhost:{server.spare_port}"}
    return {
        "key in the certfile": (good | {"certfile": server.own}, None),
        "another name": (misnamed, "Hostname mismatch"),
        "another CA": (pair | {"ca": server.other}, "certificate verify failed"),
        "the system's CAs": (pair | {"ca": None}, None),
        "name unchecked": (misnamed | {"check_hostname": False}, None),
        "nothing checked": (misnamed | {"ca": server.other, "verify_certs": False}, None),
    }[case]


CASES = ["key in the certfile", "another name", "another CA"]


@pytest.mark.parametrize("prelude", ["", GEVENT], ids=["threads", "gevent"])
@pytest.mark.parametrize("case", CASES)
def test_worker_checks_the_name_and_the_ca_and_shows_its_certificate(
    server, bare_fleet, monkeypatch, case, prelude
):
    options, complaint = settings(server, case, monkeypatch)
    worker = bare_fleet.worker(prelude=prelude + LOG, **options)

    def verdict():  # a server's first handshake can be slow enough to log a time-out
        outcome = worker.eval(OUTCOME)
        return (outcome is True or (complaint and complaint in outcome)) and outcome

    assert (wait_until(verdict) is True) == (complaint is None)


@pytest.mark.parametrize("case", ["the system's CAs", "name unchecked", "nothing checked"])
def test_looser_settings_are_honoured(server, bare_fleet, monkeypatch, case):
    assert connected(bare_fleet.host(**settings(server, case, monkeypatch)[0]))


@pytest.mark.parametrize("case", CASES)
def test_command_does_the_same(server, make_guard, monkeypatch, capsys, case):
    monkeypatch.setattr("pyguard.cli.fleet._TIMEOUT_SECONDS", 2 if "another" in case else 30)
    options, complaint = settings(server, case, monkeypatch)
    make_guard(zookeeper=options, clock=None)
    assert main(["status", "--hosts"]) == (1 if complaint else 0)
    assert (complaint or "") in capsys.readouterr().err
