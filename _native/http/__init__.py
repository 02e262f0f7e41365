"""Reads a request's address, path, method and keys, and writes the rate-limit headers."""
