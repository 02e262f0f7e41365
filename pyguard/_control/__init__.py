"""Live configuration and votes: how they are published, and spread across a fleet."""
