"""Services that show pyguard at work."""
