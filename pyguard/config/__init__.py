"""Parses and validates settings, whether they come from Python, TOML or the environment."""
