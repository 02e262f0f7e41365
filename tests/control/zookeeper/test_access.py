"""Chroots, logins, ACLs and TLS."""

import time

import pytest
from kazoo.exceptions import NoAuthError
from kazoo.security import CREATOR_ALL_ACL, READ_ACL_UNSAFE, make_acl, make_digest_acl

from pyguard import Guard
from tests.control.fleet.hosts import RULES, calls, connected, rule_names
from tests.support.waiting import wait_until

LOGIN = [("digest", "svc:s3cr3t/@:")]


def test_services_and_chroots_are_kept_apart(fleet):
    def guard(name, chroot):
        options = fleet.options() | {"zookeeper": fleet.hosts + fleet.chroot + chroot}
        return fleet.enter_context(Guard(name, **options))

    assert guard("test", "/deep/down").breaker("engine").force("open")
    assert fleet.client.exists(f"{fleet.chroot}/deep/down/pyguard-test/overrides/engine")
    others = [guard("test", "/deep/down/"), guard("test", "/deep"), guard("x", "/deep/down")]
    wait_until(lambda: all(map(connected, others)))
    assert [each.breaker("engine").state for each in others] == ["open", "closed", "closed"]


def test_only_the_login_can_touch_what_it_creates(fleet, logged):
    first = fleet.host(auth_data=LOGIN)
    second = fleet.host(hosts=f"svc:s3cr3t%2F%40:@{fleet.hosts}")
    calls(first.breaker("voted"), 20, fail=True)
    assert first.breaker("forced").force("open")
    assert first.publish(RULES.format("new"))
    wait_until(lambda: rule_names(second) == ["new"])
    with pytest.raises(NoAuthError):
        fleet.read("rules")

    fleet.client.add_auth(*LOGIN[0])
    wait_until(lambda: len(fleet.children("reports")) == 2)
    paths = [fleet.root]
    for path in paths:
        assert fleet.client.get_acls(path)[0] == [make_digest_acl("svc", "s3cr3t/@:", all=True)]
        paths += [f"{path}/{child}" for child in fleet.client.get_children(path)]
    assert len(paths) == 12
    assert logged("s3cr3t") == logged("is open to") == []


def test_root_that_was_made_without_the_login_is_reported(fleet, logged):
    fleet.write("overrides")
    assert fleet.host().breaker("engine").force("open")
    assert logged("is open to") == []
    guard = fleet.host(auth_data=LOGIN)
    fleet.settle(guard)
    assert (guard.breaker("engine").state, len(logged("is open to"))) == ("open", 1)


def test_chroot_has_exactly_the_acl_that_is_given(fleet):
    acl = [make_digest_acl("svc", "s3cr3t/@:", all=True)]
    fleet.host(auth_data=LOGIN, default_acl=acl)
    fleet.client.add_auth(*LOGIN[0])
    assert fleet.client.get_acls(fleet.chroot)[0] == acl


@pytest.mark.parametrize("second_chroot", ["/apps/live", "/apps", "/apps/other", "/apps/live/in"])
@pytest.mark.parametrize("second_login", ["billing:other@", ""])
def test_services_with_their_own_logins_share_a_chroot(fleet, second_chroot, second_login):
    def guard(name, login, chroot):
        options = fleet.options() | {"zookeeper": login + fleet.hosts + fleet.chroot + chroot}
        return fleet.enter_context(Guard(name, **options))

    assert guard("scan", "scan:s3cr3t@", "/apps/live").breaker("engine").force("open")
    assert guard("billing", second_login, second_chroot).breaker("engine").force("open")
    root = f"{fleet.chroot}/apps/live/pyguard-scan"
    for attempt in (fleet.client.get_children, fleet.client.delete):
        with pytest.raises(NoAuthError):
            attempt(root)


def test_chroot_of_one_login_is_opened_to_others_as_the_manual_says(fleet):
    fleet.host(auth_data=LOGIN, default_acl=[make_digest_acl("svc", "s3cr3t/@:", all=True)])
    fleet.client.add_auth(*LOGIN[0])
    anyone = make_acl("world", "anyone", create=True, read=True)
    fleet.client.set_acls(fleet.chroot, [*CREATOR_ALL_ACL, anyone])
    with Guard("billing", **fleet.options(hosts=f"billing:other@{fleet.hosts}")) as other:
        wait_until(lambda: other.breaker("engine").force("open"))


@pytest.mark.parametrize("login", [("digest", "svc:wr0ng"), ("no-such-scheme", "svc:wr0ng")])
def test_bad_login_is_logged_once_without_the_password(fleet, logged, login):
    fleet.host(auth_data=LOGIN)
    guard = fleet.host(auth_data=[login], wait=False)
    wait_until(lambda: logged("check the login"))
    assert not guard.breaker("engine").force("open")
    assert calls(guard.breaker("other"), 5) == 5
    assert len(logged("check the login")) == 1
    assert logged("wr0ng") == []
    assert "wr0ng" not in repr(guard.stats()) + repr(guard._parts.settings)


def test_host_that_may_not_register_does_not_hammer_the_server(fleet, zookeeper_proxy, logged):
    fleet.write("votes")
    fleet.write("hosts", acl=READ_ACL_UNSAFE)
    guard = fleet.host(hosts=zookeeper_proxy.hosts, wait=False)
    wait_until(lambda: logged("check the login"))
    wait_until(lambda: guard.breaker("engine").force("open"))
    began, before = time.monotonic(), len(zookeeper_proxy.requests)
    time.sleep(0.5)  # for any further requests to be counted
    assert not connected(guard)
    assert len(zookeeper_proxy.requests) - before < 30 + 30 * (time.monotonic() - began)


def test_change_that_is_refused_holds_up_nothing_else(fleet, logged):
    admin = make_digest_acl("svc", "s3cr3t/@:", all=True)
    fleet.write("overrides")
    fleet.write("rules", b'{"format": 1}', acl=[admin, *READ_ACL_UNSAFE])
    fleet.write("overrides/secret", acl=[admin])
    guard = fleet.host()
    assert not guard.publish(RULES.format("new"))
    assert guard.breaker("engine").force("open")
    fleet.settle(guard)
    assert rule_names(guard) == ["new"]
    assert len(logged('refuses to change node "rules"')) == 1
    assert len(logged('"overrides/secret" is ignored')) == 1
    assert logged("is unavailable") == []


def test_tls(tls_zookeeper, bare_fleet, logged):
    tls = dict(tls_zookeeper.tls)
    first, second = bare_fleet.use(tls.pop("hosts")).of(2, **tls)
    assert first.publish(RULES.format("new"))
    wait_until(lambda: rule_names(second) == ["new"])

    distrustful = bare_fleet.host(**tls | {"ca": None}, wait=False)
    wait_until(lambda: logged("certificate verify failed"))
    assert rule_names(distrustful) == []
