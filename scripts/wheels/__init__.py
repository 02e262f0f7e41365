"""Builds, audits and tests the wheels of every platform on one Linux machine: `make wheels`."""
