"""The store of live config and votes in ZooKeeper."""
