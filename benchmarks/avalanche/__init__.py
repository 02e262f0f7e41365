"""Good answers under overload: `make avalanche`. The method is in docs/avalanche-benchmark.md."""
