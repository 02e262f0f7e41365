"""Good answers a second under overload: `make avalanche`. The method is in docs/avalanche.md."""
