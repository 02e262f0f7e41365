"""Measures the host's CPU and memory, and scales adaptive rules by them."""
