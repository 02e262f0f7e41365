"""The real lease logic and the real script, for many hosts on a simulated clock."""
