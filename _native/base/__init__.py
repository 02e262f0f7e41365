"""Atomics, the clock, hashing, system calls and the refusal exceptions."""
