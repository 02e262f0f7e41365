"""Fleet-wide buckets: leases, calls of the Lua script, and the local fallback in an outage."""
