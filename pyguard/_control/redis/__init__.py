"""The store of live config and votes in Redis, for a guard without ZooKeeper."""
