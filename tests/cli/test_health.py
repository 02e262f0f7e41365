def test_servers_that_no_worker_has_asked_are_not_down(cli, make_guard):
    make_guard(redis="redis://127.0.0.1:1", zookeeper="127.0.0.1:1")
    status = cli("status")
    assert status.row("Redis")[1:] == status.row("ZooKeeper")[1:] == ["not", "contacted", "yet"]
