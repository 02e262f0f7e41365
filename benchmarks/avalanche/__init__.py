"""Good answers under overload: `make avalanche`. See docs/internals/avalanche-benchmark.md."""
