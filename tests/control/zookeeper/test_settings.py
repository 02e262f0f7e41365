import traceback

import pytest

from pyguard import ConfigError, Guard
from pyguard._control.zookeeper.settings import parse_ensemble

HOSTS = {"hosts": "svc:s3cr3t@127.0.0.1:1"}


@pytest.mark.parametrize(
    ("value", "hosts", "chroot", "logins"),
    [
        ("zk1", "zk1", "", []),
        (" zk1:2181, zk2:2181,/ ", "zk1:2181,zk2:2181", "", []),
        ("zk://[::1]:2181/a/b/", "[::1]:2181", "/a/b", []),
        ("u:p%40/@:@zk1/a", "zk1", "/a", [("digest", "u:p@/@:")]),
        (
            {"hosts": ["a", "b/c"], "auth_data": [["digest", "u:p"]]},
            "a,b",
            "/c",
            [("digest", "u:p")],
        ),
    ],
)
def test_spellings(value, hosts, chroot, logins):
    found = parse_ensemble(value)
    assert (found.options["hosts"], found.chroot) == (hosts, chroot)
    assert found.options["auth_data"] == logins


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (2181, "write it as"),
        ({}, '"hosts"'),
        ("", "host or a port"),
        ("svc:s3cr3t@zk1:0", "host or a port"),
        ("svc:s3cr3t@zk1:65536", "host or a port"),
        ("svc:s3cr3t@zk1 zk2", "host or a port"),
        ("svc:s3cr3t@zk1..example", "host or a port"),
        ("svc:s3cr3t@[1.2]:2181", "host or a port"),
        ("http://zk1:2181", "host or a port"),
        ("s3cr3t@zk1", "no password"),
        ("svc:s3cr3t@zk1/a//b", "chroot"),
        ("svc:s3cr3t@zk1/a/../b", "chroot"),
        ("zk1:2181/app,zk2:2181/app", "chroot"),
        (HOSTS | {"timeuot": 1}, "timeout"),
        (HOSTS | {"timeout": 0}, "timeout"),
        (HOSTS | {"handler": None}, "unknown option"),
        (HOSTS | {"auth_data": "svc:s3cr3t"}, "auth_data"),
        (HOSTS | {"auth_data": ("digest", "svc:s3cr3t")}, "auth_data"),
        (HOSTS | {"default_acl": "world:anyone:r"}, "default_acl"),
        (HOSTS | {"sasl_options": {"password": "s3cr3t"}}, "sasl_options"),
        (HOSTS | {"use_ssl": "false"}, "use_ssl"),
        (HOSTS | {"use_ssl": True, "verify_certs": False, "check_hostname": True}, "verify_certs"),
        (HOSTS | {"ca": __file__}, "use_ssl"),
        (HOSTS | {"use_ssl": True, "ca": "/no/such/file"}, "ca file"),
        (HOSTS | {"use_ssl": True, "ca": __file__}, "ca file"),
        (HOSTS | {"use_ssl": True, "certfile": __file__, "keyfile_password": "s3cr3t"}, "certfile"),
        (HOSTS | {"use_ssl": True, "keyfile": __file__}, "certfile"),
    ],
)
def test_bad_setting_names_its_cause_and_no_password(value, cause):
    with pytest.raises(ConfigError, match="zookeeper") as caught:
        Guard("test", zookeeper=value)
    assert cause in str(caught.value)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))
