"""What hosts share: limits through Redis. Imported only when a guard is given a server."""
