"""Votes, overrides and published rules, shared through ZooKeeper by the elected worker."""
