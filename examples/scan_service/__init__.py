"""A threat-scan API behind a guard, the engine that it calls, and a demo of the two."""
