"""What the host measures of its own load, and what it makes of that."""
